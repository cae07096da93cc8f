/* Which programs a GPU's interpreter takes. What their bytecode does is for tests/fuzz to check. */
#include "device/translate/bytecode.h"
#include "device/kernel/abi.h"
#include "tests/daemon/verify/verifying.h"

static bool translates(const char *text, struct error *error) {
    static const struct target gpu = {
        .threads = GPU_THREADS, .local_bytes = GPU_LOCAL_BYTES, .registers = GPU_REGISTERS};
    struct verified verified = accepted(text);
    struct bytes bytecode = {0};
    bool translated = bytecode_translate(&gpu, &verified, &bytecode, error);
    bytes_free(&bytecode);
    verified_free(&verified);
    return translated;
}

Test(bytecode, reuses_the_registers_of_dead_values_and_refuses_too_many_live_ones) {
    struct bytes text = {0};
    bytes_print(&text, "%%0 = scalar i32 0 9\n");
    for (int i = 0; i < 4 * GPU_REGISTERS; i++)
        bytes_print(&text, "%%%d = neg i32 %%%d\n", i + 1, i);
    assert_success(translates(text.data, &error));
    for (int i = 0; i < GPU_REGISTERS; i++) bytes_print(&text, "neg i32 %%%d\n", i);
    expect_refusal(translates(text.data, &error), "and the interpreter has 256");
    bytes_free(&text);
}

#define WAVE "%0 = thread i32 0 32\n%1 = const i32 4\n"
#define UNEVEN_LOOP "%2 = range i32 %0\nend %2\n"
#define SHUFFLE "shuffle i32 %0 1\n"
#define REPEATED(body) "%3 = range i32 %1\n" body "end %3\n"

Test(bytecode, refuses_a_shuffle_that_a_wave_could_reach_in_parts) {
    expect_refusal(translates(WAVE UNEVEN_LOOP SHUFFLE, &error), "a loop that threads leave apart");
    expect_refusal(translates(WAVE REPEATED(SHUFFLE UNEVEN_LOOP), &error), "leave apart");
    assert_success(translates(WAVE SHUFFLE UNEVEN_LOOP, &error));
    assert_success(translates(WAVE UNEVEN_LOOP "barrier\n" REPEATED(SHUFFLE), &error));
}

/* hopper-code [misaligned] < PROGRAM > CUBIN
 *
 * Compiles a program's text for sm_90 as the daemon would, on a machine that has no such card. */
#include <string.h>

#include "daemon/verify/verify.h"
#include "tests/fuzz/compiling.h"

enum { NO_COMPILER = 77 };

int main(int argc, char **argv) {
    struct bytes identity = {0}, object = {0};
    struct error error;
    if (!cuda_toolchain.open(&identity, &error)) return fputs(error.text, stderr), NO_COMPILER;
    char *text = NULL;
    ssize_t size = getdelim(&text, &(size_t){0}, '\0', stdin);
    struct program program;
    struct verified verified;
    REQUIRE(size > 0, "there is no program");
    REQUIRE(program_parse(text, (size_t)size, &program, &error) &&
                admit(&hopper, &program, &verified, &error),
            "%s", error.text);
    compile(&hopper, &verified, &cuda_toolchain, argc > 1 && strcmp(argv[1], "misaligned") == 0,
            &object);
    bool written = fwrite(object.data, object.size, 1, stdout) == 1;
    bytes_free(&identity), bytes_free(&object), verified_free(&verified), free(text);
    return !written;
}

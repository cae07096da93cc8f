#include <math.h>

#include "protocol/wire/program.h"
#include "tests/protocol/expect.h"

static struct program parse(const char *text) {
    struct program program;
    assert_success(program_parse(text, strlen(text), &program, &error));
    return program;
}

Test(program_text, labels_need_not_be_positions) {
    struct program program = parse("program copy\r\n"
                                   "%70 = buffer f16 8  # a comment\n\n"
                                   "%3 = const i32 -1\n"
                                   "\t%0 = load f16x4 %70 %3 2\n"
                                   "store %70 %3 %0");
    cr_assert_eq(program.count, 4);
    cr_expect_str_eq(program.name, "copy");
    cr_expect_eq(program.uops[1].immediate[0], -1);
    const struct uop *load = &program.uops[2], *store = &program.uops[3];
    cr_expect(load->op == OP_LOAD && load->dtype == DTYPE_F16 && load->lanes == 4);
    cr_expect(load->immediate[0] == 2 && store->immediate[0] == 0);
    cr_expect_arr_eq(uop_sources(&program, store), ((uint32_t[]){0, 1, 2}), 3 * sizeof(uint32_t));
    program_free(&program);
}

Test(program_text, constants_keep_their_extremes) {
    struct program program = parse("const f32 -inf\nconst f64 nan\nconst f64 0.1\n"
                                   "const u64 18446744073709551615\n"
                                   "const i64 -9223372036854775808");
    double values[3];
    for (int i = 0; i < 3; i++) memcpy(&values[i], program.uops[i].immediate, sizeof(double));
    cr_expect(values[0] == -INFINITY && isnan(values[1]) && values[2] == 0.1);
    cr_expect_eq((uint64_t)program.uops[3].immediate[0], UINT64_MAX);
    cr_expect_eq(program.uops[4].immediate[0], INT64_MIN);
    program_free(&program);
}

Test(program_text, a_mistake_is_named_with_its_line) {
    static const char *const cases[][2] = {
        {"\n%0 = frobnicate f32", "line 2: expected an op, found \"frobnicate\""},
        {"%0 = const f33 1", "expected a dtype"},
        {"%0 = const f32x 1", "expected a vector"},
        {"%0 = const f32 1,5", "expected a number"},
        {"%0 = const i32 1.5", "expected a whole number"},
        {"%0 = const u64 18446744073709551616", "expected a whole number"},
        {"%0 = const i32", "an operand is missing"},
        {"%0 = const i32 1 2", "expected the end of the line"},
        {"%0 const i32 1", "expected \"=\""},
        {"%0 = const i32 1\n%0 = const i32 2", "%0 is defined twice"},
        {"%0 = neg i32 %1", "%1 is not defined"},
        {"%0 = neg i32 %0", "does not come before it"},
        {"%999999 = const i32 1", "a label from"},
        {"%0 = const i32 1\nadd i32 %0", "add takes 2 to 2 sources, not 1"},
        {"%0 = const f32 1\nwmma f32x4 %0 %0 %0 other", "a matrix layout"},
    };
    struct program program;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(program_parse(cases[i][0], strlen(cases[i][0]), &program, &error),
                       cases[i][1]);
    expect_refusal(program_parse("a\0b", 3, &program, &error), "NUL");
}

Test(program_text, a_program_crosses_the_wire_whole_or_not_at_all) {
    struct program sent = parse("program p\n%0 = const i32 7\n%1 = add i32 %0 %0"), received;
    struct bytes wire = {0};
    program_encode(&sent, &wire);
    assert_success(program_decode((struct cursor){wire.data, wire.size}, &received, &error));
    cr_expect_str_eq(received.name, "p");
    cr_assert(received.count == 2 && received.source_count == 2);
    cr_expect_arr_eq(received.uops, sent.uops, 2 * sizeof *sent.uops);
    program_free(&received);
    for (size_t size = 0; size < wire.size; size++)
        expect_refusal(program_decode((struct cursor){wire.data, size}, &received, &error), "");
    wire.data[wire.size - sizeof(uint32_t)] = 1;
    expect_refusal(program_decode((struct cursor){wire.data, wire.size}, &received, &error),
                   "uop 1: source 1 does not come before it");
    program_free(&sent);
    bytes_free(&wire);
}

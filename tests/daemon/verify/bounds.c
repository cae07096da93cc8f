/* What the verifier proves. That it never proves too much is for tests/fuzz to show; these tests
 * see that it proves enough. */
#include "tests/daemon/verify/verifying.h"

#define PARTS                                                                                      \
    "%0 = buffer f32 1024\n%1 = scalar i32 0 31\n%2 = scalar i32 -4 4\n%3 = const i32 32\n"        \
    "%4 = load i32 %0 %1\n%5 = const f32 0\n%6 = const bool 1\n%7 = const i32 1\n"

static void expect_interval(const char *text, int64_t least, int64_t most) {
    struct fact fact = last_fact(text);
    cr_expect(fact.least == least && fact.most == most, "%s gives %ld to %ld", text + strlen(PARTS),
              (int64_t)fact.least, (int64_t)fact.most);
}

Test(bounds, follow_arithmetic) {
    expect_interval(PARTS "sub i32 %1 %2", -4, 35);
    expect_interval(PARTS "mul i32 %1 %2", -124, 124);
    expect_interval(PARTS "div i32 %4 %3", INT32_MIN / 32, INT32_MAX / 32);
    expect_interval(PARTS "mod i32 %4 %3", -31, 31);
    expect_interval(PARTS "and i32 %4 %1", 0, 31);
    expect_interval(PARTS "xor i32 %1 %7", 0, 31);
    expect_interval(PARTS "shl i32 %2 %7", -8, 8);
    expect_interval(PARTS "shr i32 %1 %7", 0, 15);
    expect_interval(PARTS "where i32 %6 %2 %3", -4, 32);
    expect_interval(PARTS "cast i64 %2", -4, 4);
}

Test(bounds, see_a_maximum_or_a_minimum_in_a_choice) {
#define COMPARED PARTS "%8 = lt bool %4 %1\n"
    expect_interval(COMPARED "where i32 %8 %1 %4", 0, INT32_MAX);
    expect_interval(COMPARED "where i32 %8 %4 %1", INT32_MIN, 31);
    expect_interval(COMPARED "where i32 %8 %2 %4", INT32_MIN, INT32_MAX);
    expect_interval(COMPARED "where i32 %8 %1 %2", -4, 31);
    expect_interval(PARTS "%8 = ne bool %4 %1\nwhere i32 %8 %1 %4", INT32_MIN, INT32_MAX);
}

Test(bounds, know_that_integers_wrap) {
    expect_interval(PARTS "add i32 %4 %7", INT32_MIN, INT32_MAX);
    expect_interval(PARTS "cast u8 %2", 0, 255);
    expect_interval(PARTS "div i32 %1 %2", INT32_MIN, INT32_MAX);
    cr_expect(last_fact(PARTS "add i32 %1 %2").exact);
    cr_expect(!last_fact(PARTS "neg i32 %4").exact);
}

Test(bounds, check_an_access_only_if_it_may_be_outside) {
    cr_expect(!last_fact(PARTS "load f32 %0 %1 992").checked);
    cr_expect(last_fact(PARTS "load f32 %0 %1 993").checked);
    cr_expect(last_fact(PARTS "load f32x2 %0 %1 992").checked);
    cr_expect(!last_fact(PARTS "load f16 %0 %1 2016").checked);
    cr_expect(!last_fact(PARTS "store %0 %2 %5 4").checked);
    cr_expect(last_fact(PARTS "store %0 %2 %5 3").checked);
    cr_expect(last_fact(PARTS "load f32 %0 %4").checked);
}

Test(bounds, move_a_vector_whole_only_at_a_multiple_of_its_size) {
    cr_expect(last_fact(PARTS "%8 = mul i32 %1 %3\nload f32x4 %0 %8 4").aligned);
    cr_expect(!last_fact(PARTS "%8 = mul i32 %1 %3\nload f32x4 %0 %8 2").aligned);
    cr_expect(!last_fact(PARTS "load f32x4 %0 %1").aligned);
}

static void expect_writes(const char *text, uint64_t start, uint64_t end) {
    struct verified verified = accepted(text);
    struct span writes = verified.buffers[0].writes;
    cr_expect(writes.start == start && writes.end == end, "it writes %lu to %lu", writes.start,
              writes.end);
    verified_free(&verified);
}

Test(bounds, give_the_bytes_that_a_program_may_write) {
    expect_writes(PARTS, 0, 0);
    expect_writes(PARTS "store %0 %1 %5 100\nstore %0 %7 %5 200", 400, 808);
    expect_writes(PARTS "store %0 %4 %5", 0, 4096);
    /* The greatest u64, plus 100, is 99. */
    expect_writes(PARTS "%8 = cast u64 %4\nstore %0 %8 %5 100", 0, 4096);
}

/* A 3 by 3 convolution of a 32 by 32 image with one pixel of padding, as tinygrad writes it. %14 to
 * %17 keep the row and the column inside. */
#define PADDED                                                                                     \
    PARTS "%8 = scalar i32 0 2\n%9 = scalar i32 0 2\n%10 = scalar i32 0 31\n%11 = const i32 33\n"  \
          "%12 = add i32 %1 %8\n%13 = add i32 %10 %9\n"                                            \
          "%20 = lt bool %12 %7\n%14 = ne bool %20 %6\n%15 = lt bool %12 %11\n"                    \
          "%21 = lt bool %13 %7\n%16 = ne bool %21 %6\n%17 = lt bool %13 %11\n"                    \
          "%22 = mul i32 %1 %3\n%23 = mul i32 %8 %3\n%24 = add i32 %22 %10\n"                      \
          "%25 = add i32 %23 %9\n%26 = add i32 %24 %25\n"                                          \
          "%27 = and bool %14 %15\n%28 = and bool %27 %16\n"

Test(bounds, use_a_gate_to_prove_a_padded_load) {
    cr_expect(!last_fact(PADDED "%29 = and bool %28 %17\nload f32 %0 %26 %29 %5 -33").checked);
    cr_expect(last_fact(PADDED "%29 = or bool %28 %17\nload f32 %0 %26 %29 %5 -33").checked);
    cr_expect(last_fact(PADDED "load f32 %0 %26 %28 %5 -33").checked);
}

Test(bounds, trust_no_gate_whose_index_may_wrap_past_it) {
    cr_expect(last_fact(PARTS "%8 = cast u8 %4\n%9 = const u8 100\n%10 = lt bool %9 %8\n"
                              "%11 = add u8 %8 %9\nload f32 %0 %11 %10 %5 -201")
                  .checked);
}

Test(bounds, use_a_gate_to_prove_a_quotient) {
#define HALVED(offset)                                                                             \
    PARTS "%8 = const i32 20\n%9 = lt bool %1 %8\n%10 = shr i32 %1 %7\nload f32 %0 %10 %9 "        \
          "%5 " offset
    cr_expect(!last_fact(HALVED("1014")).checked);
    cr_expect(last_fact(HALVED("1015")).checked);
}

Test(bounds, use_a_gate_to_prove_a_gather_of_rows_whose_index_could_otherwise_wrap) {
#define GATHER(bound)                                                                              \
    PARTS "%8 = const i32 -1\n%9 = const i32 " bound "\n%10 = lt bool %8 %4\n"                     \
          "%11 = lt bool %4 %9\n%12 = and bool %10 %11\n"                                          \
          "%13 = mul i32 %4 %3\n%14 = add i32 %13 %1\nload f32 %0 %14 %12 %5"
    cr_expect(!last_fact(GATHER("32")).checked);
    cr_expect(last_fact(GATHER("33")).checked);
}

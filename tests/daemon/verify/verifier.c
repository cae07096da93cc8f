/* The verifier's rules, each with the message that it gives. */
#include <stdio.h>

#include "tests/daemon/verify/verifying.h"

/* Something of each kind for a case to use. The case's first uop is number 10. */
#define PARTS                                                                                      \
    "%0 = buffer f32 16\n%1 = const i32 1\n%2 = const f32 1\n%3 = const bool 1\n"                  \
    "%4 = load f32x4 %0 %1\n%5 = load i32 %0 %1\n%6 = private f32 4\n%7 = const i64 1\n"           \
    "%8 = load f16x4 %0 %1\n%9 = load f16x2 %0 %1\n"
#define WAVE "%10 = thread i32 0 32\n"

Test(verifier, accepts_an_empty_program) {
    struct verified verified = accepted("");
    cr_expect_eq(verified.threads, 1);
    verified_free(&verified);
}

Test(verifier, refuses_arithmetic_on_the_wrong_types) {
    EXPECT_REFUSALS(
        {PARTS "add f32 %2 %1", "uop 10 (add): source 1 is i32x1 where f32x1 belongs"},
        {PARTS "add f32 %2 %4", "source 1 is f32x4 where f32x1 belongs"},
        {PARTS "add f32 %0 %2", "source 0 is a buffer, which has no value"},
        {PARTS "%10 = barrier\nneg i32 %10", "source 0 is a barrier, which has no value"},
        {PARTS "add f32x4 %4 %4", "it cannot be a vector"}, {PARTS "add %2 %2", "it needs a dtype"},
        {"barrier i32", "it takes no dtype"}, {PARTS "sqrt i32 %1", "it takes floats"},
        {PARTS "xor f32 %2 %2", "it takes integers or bools"},
        {PARTS "shl i32 %1 %2", "it takes integers"}, {PARTS "shr bool %3 %1", "it takes integers"},
        {PARTS "lt i32 %1 %1", "it gives a bool"},
        {PARTS "eq bool %1 %7", "source 1 is i64x1 where i32x1 belongs"},
        {PARTS "where f32 %1 %2 %2", "source 0 is i32x1 where boolx1 belongs"},
        {PARTS "bitcast f64 %2", "its source must be of the same size"},
        {"scalar f32 0 1", "a scalar is an integer or a bool"});
}

Test(verifier, refuses_malformed_accesses) {
    EXPECT_REFUSALS(
        {PARTS "load f32 %1 %1", "source 0 must be memory"},
        {PARTS "load f32 %0 %2", "the index must be one integer"},
        {PARTS "store %0 %1 %6", "what it moves must be a value"},
        {PARTS "load f32x3 %0 %1", "it must move 1, 2, 4, 8 or 16 lanes"},
        {PARTS "load i32 %6 %1", "private memory is accessed only as its own dtype"},
        {PARTS "load f32 %0 %5 281474976710657", "its offset is 281474976710657, outside"},
        {PARTS "load f32 %0 %1 %3", "a gate needs a value to give otherwise"},
        {PARTS "load f32x4 %0 %1 %3 %2", "source 3 is f32x1 where f32x4 belongs"},
        {PARTS "store %0 %1 %2 %1", "source 3 is i32x1 where boolx1 belongs"},
        {PARTS "store %0 %1 %2 15", "a store to buffer 0 (16 f32) at index 16 is outside it"},
        {PARTS "load f32x4 %6 %1", "a load from private memory (4 f32) at index 1 is outside it"},
        {"buffer f32 -1", "its size is -1, outside"});
}

Test(verifier, refuses_malformed_vectors_and_wave_ops) {
    EXPECT_REFUSALS(
        {PARTS "stack f32x4 %2 %2", "it needs a source for each lane"},
        {PARTS "lane f32 %4 4", "its lane is 4, outside 0 to 3"},
        {PARTS WAVE "shuffle f32 %2 32", "its mask is 32, outside 0 to 31"},
        {PARTS WAVE "wmma f32x4 %8 %9 %4 nv_k16", "source 0 is f16x4 where f16x8 belongs"},
        {PARTS WAVE "wmma f32x2 %8 %9 %4 nv_k8", "its result must be like source 2"},
        {PARTS WAVE "%11 = load i32x4 %0 %1\nwmma i32x4 %8 %9 %11 nv_k8", "floats into floats"},
        {PARTS "shuffle f32 %2 1", "a block of 1 threads cannot shuffle or wmma"},
        {PARTS WAVE "wmma f32x4 %8 %8 %4 cdna_k16", "that takes a multiple of 64"});
}

Test(verifier, refuses_a_malformed_grid) {
    EXPECT_REFUSALS(
        {PARTS "block f32 %2 0", "it must be an integer"},
        {PARTS "block i32 %1 3", "its axis is 3, outside 0 to 2"},
        {PARTS "block i32 %1 1\nblock i32 %1 1", "axis 1 is declared twice"},
        {PARTS "block i32 %5 0", "its extent must follow from scalars alone"},
        {PARTS "%10 = block i32 %1 0\nblock i32 %10 1", "must follow from scalars alone"},
        {"thread i8 0 4", "it must be an integer of 16 bits or more"},
        {"thread i32 0 0", "its extent is 0, outside 1 to 512"},
        {"thread i32 2 2\nthread i32 2 2", "axis 2 is declared twice"},
        {"thread i32 0 32\nthread i32 1 17", "more than 512 threads in a block"});
}

Test(verifier, refuses_loops_that_do_not_nest) {
    EXPECT_REFUSALS(
        {PARTS "range i32 %1", "the loop at uop 10 has no end"},
        {PARTS "range f32 %2", "it must be an integer"}, {PARTS "end %1", "must be a range"},
        {PARTS "%10 = range i32 %1\nend %10 %3", "only a loop ends on a condition"},
        {PARTS "%10 = loop\n%11 = loop\nend %10 %3", "uop 10 is not the innermost open loop"},
        {PARTS "%10 = loop\nend %10 %3\nend %10 %3", "uop 10 is not the innermost open loop"},
        {PARTS "%10 = range i32 %1\nend %10\nneg i32 %10", "it uses uop 10, whose loop has ended"},
        {PARTS "%10 = loop\n%11 = neg i32 %1\nend %10 %3\nneg i32 %11", "it uses uop 11, whose"});
}

Test(verifier, refuses_a_meeting_that_some_threads_may_miss) {
#define MISSED "not every thread may reach it"
    EXPECT_REFUSALS({PARTS WAVE "%11 = range i32 %10\nbarrier\nend %11", MISSED},
                    {PARTS WAVE "%11 = range i32 %5\nshuffle f32 %2 1\nend %11", MISSED},
                    {PARTS WAVE "%11 = loop\nwmma f32x4 %8 %9 %4 nv_k8\nend %11 %3", MISSED},
                    {PARTS WAVE "%11 = range i32 %10\n%12 = range i32 %1\nbarrier", MISSED},
                    {PARTS WAVE "%11 = shuffle i32 %1 1\n%12 = range i32 %11\nbarrier", MISSED});
}

Test(verifier, runs_blocks_one_at_a_time_only_if_they_meet_unequally) {
#define LOOP_OF(count)                                                                             \
    PARTS WAVE "%11 = block i32 %1 0\n%12 = range i32 " count "\nbarrier\nend %12"
    struct verified alike = accepted(LOOP_OF("%1")), unlike = accepted(LOOP_OF("%11"));
    cr_expect(alike.meets && !alike.solitary);
    cr_expect(unlike.meets && unlike.solitary);
    verified_free(&alike);
    verified_free(&unlike);
}

/* The caller frees it. An "@" in `line` stands for a label that is new each time. */
static struct bytes repeated(const char *start, const char *line, unsigned count) {
    struct bytes text = {0};
    bytes_print(&text, "%s", start);
    for (unsigned i = 0; i < count; i++)
        for (const char *at = line; *at; at++)
            *at == '@' ? bytes_print(&text, "%%%u", 100 + i) : bytes_append(&text, at, 1);
    return text;
}

static void expect_limit(const char *start, const char *line, unsigned most, const char *message) {
    struct bytes within = repeated(start, line, most), beyond = repeated(start, line, most + 1);
    struct verified verified;
    struct error error = {0};
    verify_text(within.data, &verified, &error);
    cr_expect_neq(error.status, UOPD_LIMIT, "%s", error.text);
    verified_free(&verified);
    expect_refused(beyond.data, message);
    bytes_free(&within);
    bytes_free(&beyond);
}

Test(verifier, keeps_to_its_stated_limits) {
    expect_limit("", "local f32 1024\n", 12, "more than 49152 bytes of local memory");
    expect_limit("", "private f64 512\n", 2, "more than 8192 bytes of private memory");
    expect_limit("", "private f64 0\n", 1024, "more than 8192 bytes of private memory");
    expect_limit("", "buffer u8 1\nscalar u8 0 1\n", 500,
                 "1002 buffers and scalars, but the limit");
    expect_limit("", "loop\n", 64, "loops nest more than 64 deep");
    expect_limit("%0 = buffer f64 1024\n%1 = thread i32 0 512\nbarrier\n", "load f64x16 %0 %1\n",
                 767, "a block's values take more than 48 MiB");
    expect_limit("%0 = buffer f64 1024\n%1 = thread i32 0 16\n", "load f64x16 %0 %1\n", 24575,
                 "a block's values take more than 48 MiB");
}

/* The ops that it estimates for 1,280 rounds of work, in a loop of at most one round. */
static double ops_within(const char *count) {
    char text[256];
    snprintf(text, sizeof text,
             "%%0 = %s\n%%1 = const i32 1280\n%%2 = range i32 %%0\n%%3 = range i32 %%1\n"
             "add i32 %%3 %%3\nend %%3\nend %%2\n",
             count);
    struct verified verified = accepted(text);
    double ops = verified.effort.ops;
    verified_free(&verified);
    return ops;
}

Test(verifier, takes_a_branch_to_be_rare_only_if_threads_choose_it) {
    cr_expect_geq(ops_within("scalar i32 0 1"), 1280);
    cr_expect_lt(ops_within("thread i32 0 2"), 128);
}

static unsigned count_polled(const char *start, unsigned loops) {
    struct bytes text = repeated(start, "@ = range i32 %0\nend @\n", loops);
    struct verified verified = accepted(text.data);
    unsigned polled = 0;
    for (uint32_t i = 0; i < verified.program.count; i++) polled += verified.facts[i].polled;
    verified_free(&verified);
    bytes_free(&text);
    return polled;
}

Test(verifier, lets_blocks_pause_only_in_long_loops) {
    cr_expect_eq(count_polled("%0 = const i32 1000\n", 100), 0);
    cr_expect_eq(count_polled("%0 = const i32 5000000\n", 1), 1);
    cr_expect_eq(count_polled("%0 = scalar i32 0 2000000000\n", 1), 1);
}

Test(verifier, lets_no_block_outlast_a_cancel_in_many_short_loops) {
    cr_expect_eq(count_polled("%0 = const i32 4000000\n", 1000), 998);
    cr_expect_eq(count_polled("%0 = const i32 4000000\nthread i32 0 512\n", 1), 1);
}

/* Each of 512 threads loads 256 floats in each block, from a buffer of so many. */
static bool reads_once(unsigned floats, unsigned blocks, const char *then) {
    struct bytes text = {0};
    bytes_print(&text,
                "%%0 = buffer f32 %u\n%%1 = const i32 %u\n%%2 = block i32 %%1 0\n"
                "%%3 = thread i32 0 512\n%%4 = const i32 256\n%%5 = range i32 %%4\n"
                "%%6 = mul i32 %%3 %%4\n%%7 = add i32 %%6 %%5\n%%8 = load f32 %%0 %%7\n%send %%5\n",
                floats, blocks, then);
    struct verified verified = accepted(text.data);
    bool once = is_read_once(&verified, verified.buffers);
    verified_free(&verified);
    bytes_free(&text);
    return once;
}

Test(verifier, knows_a_large_buffer_that_is_read_once) {
    cr_expect(reads_once(512 * 256, 1, ""));
    cr_expect_not(reads_once(512 * 256, 8, ""), "every block reads it");
    cr_expect_not(reads_once(512 * 256, 1, "store %0 %7 %8\n"), "it is written too");
    cr_expect_not(reads_once(1024, 1, ""), "it is small");
}

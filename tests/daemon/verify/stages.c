/* What the verifier asks of stages, copies, wgmmas and broadcasts, and what it proves. */
#include "tests/daemon/verify/verifying.h"

/* %11 has two slots of 128 by 64, for a matrix of 100 by 64 that may be shifted by 8. */
#define PARTS                                                                                      \
    "%0 = buffer f16 6408\n%1 = private f32 32\n%2 = const i32 0\n%3 = const i32 100\n"            \
    "%4 = const i32 64\n%5 = const i32 2\n%6 = thread i32 0 128\n%7 = thread i32 1 4\n"            \
    "%8 = const i32 8\n%9 = scalar i32 0 1\n%10 = matrix %0 %2 %3 %4 64 1\n"                       \
    "%11 = stage %10 %5 128 64\n%12 = tile %11 %9 %4 %2 0\n"
#define TIMES(tile) PARTS "%13 = mul i32 %7 %8\n%20 = tile %11 " tile "\nwgmma %1 %12 %20 64 1\n"
#define LOADED PARTS "%13 = private i32 1\n%14 = load i32 %13 %2\n%15 = and i32 %14 %9\n"

Test(stages, read_their_matrix_at_every_shift) {
    struct verified verified = accepted(PARTS "copy %11 %9 %8 %3 %8");
    cr_expect_eq(verified.buffers[0].reads.start, 0);
    cr_expect_eq(verified.buffers[0].reads.end, 2 * 6408);
    cr_expect_eq(verified.buffers[0].vector_alignment, 16);
    cr_expect(verified.facts[11].aligned);
    verified_free(&verified);
}

Test(stages, move_no_vectors_once_a_copy_has_an_odd_shift_or_column) {
    static const char *const texts[] = {PARTS "copy %11 %2 %9 %2 %2", PARTS "copy %11 %2 %2 %2 %9"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        struct verified verified = accepted(texts[i]);
        cr_expect_not(verified.facts[11].aligned);
        verified_free(&verified);
    }
}

Test(stages, are_few_small_and_outside_loops) {
    EXPECT_REFUSALS({PARTS "stage %10 %9 64 64", "its slots must be a const"},
                    {PARTS "stage %10 %3 64 64", "its slots must be a multiple of 1 up to 8"},
                    {PARTS "stage %10 %5 12 64", "its rows must be a multiple of 8"},
                    {PARTS "stage %10 %5 64 32", "its columns must be a multiple of 64"},
                    {PARTS "stage %10 %5 256 192", "take 229376 bytes, but the limit is 212992"},
                    {PARTS "%13 = range i32 %5\nstage %10 %5 8 64\nend %13", "in a loop"},
                    {PARTS "stage %10 %5 8 64\nstage %10 %5 8 64\nstage %10 %5 8 64\n"
                           "stage %10 %5 8 64",
                     "more than 4 stages"});
}

Test(stages, are_copied_to_within_bounds_by_a_whole_block) {
    EXPECT_REFUSALS({PARTS "copy %11 %5 %2 %2 %2", "its slot may be 2, outside 0 to 1"},
                    {PARTS "%13 = add i32 %8 %9\ncopy %11 %2 %13 %2 %2", "may reach element 6408"},
                    {PARTS "%13 = neg i32 %9\ncopy %11 %2 %13 %2 %2", "its shift may be -1"},
                    {PARTS "copy %11 %2 %2 %7 %2", "may not depend on a thread's index"},
                    {PARTS "%13 = lt bool %7 %5\ncopy %11 %2 %2 %2 %2 %13", "may not depend"},
                    {LOADED "copy %11 %15 %2 %2 %2", "that was not broadcast"},
                    {PARTS "%13 = range i32 %7\ncopy %11 %2 %2 %2 %2\nend %13", "may reach it"});
}

Test(stages, give_each_warpgroup_a_tile_within_a_slot) {
    cr_expect_eq(last_fact(TIMES("%9 %13 %2 1")).variance, VARIES_WARPGROUPS);
    EXPECT_REFUSALS({TIMES("%5 %2 %2 0"), "tile B: its slot may be 2"},
                    {TIMES("%2 %9 %2 0"), "its row must be a multiple of 8"},
                    {TIMES("%2 %2 %4 0"), "its column may be 64, outside 0 to 0"},
                    {TIMES("%2 %6 %2 0"), "the same for a whole warpgroup"},
                    {PARTS "wgmma %1 %12 %12 128 1", "it is 64 by 128, and its stage only"},
                    {PARTS "wgmma %1 %1 %12 64 1", "its factors must have the same dtype"},
                    {PARTS "%13 = private f16 8\nwgmma %1 %13 %12 64 1", "half as many elements"});
}

Test(broadcasts, make_a_loaded_value_uniform_and_keep_its_bounds) {
    struct fact fact = last_fact(LOADED "broadcast i32 %15");
    cr_expect(is_block_uniform(&fact) && fact.least == 0 && fact.most == 1);
    struct verified verified = accepted(
        LOADED "%16 = broadcast i32 %15\n%17 = range i32 %16\ncopy %11 %16 %2 %2 %2\nend %17");
    cr_expect(verified.solitary);
    verified_free(&verified);
    EXPECT_REFUSALS({LOADED "%16 = range i32 %15\nbroadcast i32 %15\nend %16", "may reach it"});
}

/* What the verifier asks of a product, and what it proves. */
#include "tests/daemon/verify/verifying.h"

/* %10 is a matrix of 100 by 64, which from element %2 on ends where its buffer does. */
#define PARTS                                                                                      \
    "%0 = buffer f16 6408\n%1 = private f32 16\n%2 = const i32 8\n%3 = const i32 100\n"            \
    "%4 = const i32 64\n%5 = scalar i32 0 9\n%6 = thread i32 0 512\n%7 = scalar i32 -1 8\n"        \
    "%10 = matrix %0 %2 %3 %4 64 1\n"
#define SQUARED(matrix) "product %1 " matrix " " matrix " %5 %5 64 128\n"
#define WITH(operands) PARTS "%11 = matrix " operands "\n" SQUARED("%11")
#define THRICE(text) text text text

Test(products, read_exactly_their_matrices) {
    struct verified verified = accepted(PARTS SQUARED("%10"));
    cr_expect_eq(verified.buffers[0].reads.start, 16);
    cr_expect_eq(verified.buffers[0].reads.end, 2 * 6408);
    verified_free(&verified);
}

Test(products, stay_within_their_buffers) {
    EXPECT_REFUSALS(
        {WITH("%0 %5 %3 %4 64 1"), "matrix A: it may reach element 6408 of buffer 0"},
        {WITH("%0 %2 %3 %4 1 101"), "it may reach element 6470"},
        {WITH("%0 %7 %3 %4 64 1"), "may be negative"},
        {WITH("%0 %2 %7 %4 64 1"), "may be negative"},
        {WITH("%0 %2 %3 %7 64 1"), "may be negative"},
        {WITH("%0 %2 %3 %4 -64 1"), "its stride is -64"},
        {PARTS "product %1 %10 %10 %5 %7 64 128", "matrix B: its start, length, depth or tile"},
        {PARTS "%11 = const i32 16777215\nproduct %1 %10 %10 %5 %11 64 128", "its tile end past"},
        {PARTS "product %1 %10 %10 %5 %5 128 128", "with a 512th of the tile's elements"});
}

Test(products, are_made_by_a_whole_block) {
    EXPECT_REFUSALS(
        {PARTS "product %1 %10 %10 %6 %5 64 128", "may not depend on a thread's index"},
        {WITH("%0 %6 %2 %4 64 1"), "may not depend on a thread's index"},
        {PARTS "%11 = range i32 %6\n" SQUARED("%10") "end %11", "not every thread may reach it"},
        {"%0 = buffer f16 1\n%1 = private f32 16\n%5 = const i32 0\nthread i32 0 256\n"
         "%10 = matrix %0 %5 %5 %5 1 1\n" SQUARED("%10"),
         "a block of 256 threads cannot make a product"});
}

Test(products, take_only_what_they_can_multiply) {
    EXPECT_REFUSALS(
        {WITH("%1 %2 %3 %4 64 1"), "source 0 must be a buffer of f16, bf16 or f32"},
        {PARTS SQUARED("%0"), "sources 1 and 2 must be matrices"},
        {PARTS "add i32 %10 %2", "source 0 is a matrix, which has no value"},
        {PARTS "%11 = matrix %0 %2 %3 %2 64 1\nproduct %1 %10 %11 %5 %5 64 128", "the same uop"},
        {PARTS "product %1 %10 %10 %5 %5 256 256", "its tile must be"});
}

Test(products, cannot_outlast_a_cancel) {
    EXPECT_REFUSALS({PARTS THRICE(THRICE(SQUARED("%10"))), "more than 8 products"},
                    {PARTS "%8 = const i32 1048577\n%11 = matrix %0 %2 %3 %8 1 0\n" SQUARED("%11"),
                     "its depth may exceed 1048576"});
    struct verified verified =
        accepted(PARTS "%8 = const i32 10000\n%9 = range i32 %8\n" SQUARED("%10") "end %9");
    cr_expect(verified.facts[verified.program.count - 3].polled);
    verified_free(&verified);
}

/* The records from which a step is found to be faster in the worker or natively. */
#include "daemon/exec/native.h"
#include "tests/protocol/expect.h"

Test(native, a_time_with_small_scalars_says_nothing_of_large_ones) {
    struct kernel kernel = {0};
    int64_t length = 2;
    struct binding binding = {.variables = &length};
    struct call call = {.scalars = &(struct uopd_scalar){.variable = 1}, .scalar_count = 1};
    native_note_trial(native_record(&kernel, &binding, &call), 100, 1);
    length = 4000;
    cr_expect_eq(native_record(&kernel, &binding, &call)->trials, 0);
    native_note_trial(native_record(&kernel, &binding, &call), 9000, 1);
    length = 4001;
    cr_expect_eq(native_record(&kernel, &binding, &call)->ns, 9000);
    length = 3;
    cr_expect_eq(native_record(&kernel, &binding, &call)->ns, 100);
}

/* How the estimates follow a device's figures. */
#include "daemon/worker/cost.h"
#include "tests/protocol/expect.h"

Test(cost, keeps_a_small_step_on_one_place_where_a_wait_is_dear) {
    struct device device = {.info = {.workgroups = 303, .wave_size = 64},
                            .target.threads = GPU_THREADS,
                            .figures.wait_ns = 1000};
    cr_expect_gt(cost_choose_places(&device, NULL, 16, true), 1);
    device.figures.wait_ns = 13200;
    cr_expect_eq(cost_choose_places(&device, NULL, 16, true), 1);
    cr_expect_gt(cost_choose_places(&device, NULL, 1 << 16, true), 200);
}

Test(cost, compiles_a_slow_program_ahead_only_where_nothing_waits_for_that) {
    struct device device = {.driver = &cuda_driver, .target.threads = GPU_THREADS};
    cr_expect(cost_favours_compiling_ahead(&device, 1e6));
    cr_expect(!cost_favours_compiling_ahead(&device, 1e4));
    device.driver = &hip_driver;
    cr_expect(!cost_favours_compiling_ahead(&device, 1e6));
    device = (struct device){.driver = &cpu_driver, .target.threads = 1};
    cr_expect(!cost_favours_compiling_ahead(&device, 1e6));
}

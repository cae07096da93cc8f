/* When the worker is asked to leave, with a driver that launches nothing. */
#include "daemon/worker/resident.h"

#include <criterion/criterion.h>

#include "protocol/base/clock.h"

static struct mailbox mailbox;
static uint32_t launched_local_bytes;

static bool launch_nothing(struct device *device, const struct module *module,
                           struct native_shape shape, void *argument, struct error *error) {
    (void)device, (void)module, (void)argument, (void)error;
    launched_local_bytes = shape.local_bytes - worker_shape(&(struct device){0}, 0).local_bytes;
    return true;
}

static enum activity runs_until_it_ends(struct device *device, struct error *error) {
    (void)error;
    return mailbox.ending == *(uint32_t *)device->state ? LAUNCH_ENDED : LAUNCH_RUNNING;
}

Test(resident, ends_a_short_handed_launch_at_once_and_the_next_only_after_a_while) {
    struct device device = {
        .driver = &(struct driver){.launch = launch_nothing, .poll = runs_until_it_ends}};
    struct resident resident = {.device = &device, .mailbox = &mailbox};
    device.state = &resident.launch.number;
    const struct {
        bool missed, old, wanted, parked;
    } launches[] = {{0, 1, 1, 0}, {1, 0, 1, 1}, {1, 1, 1, 1},
                    {1, 0, 1, 0}, {1, 0, 1, 1}, {1, 1, 0, 0}};
    struct error error;
    for (uint32_t i = 0, number = 1; i < COUNT_OF(launches); i++, mailbox.ending = number++) {
        cr_assert(resident_poll(&resident, true, clock_ns(), &error));
        cr_assert_eq(resident.launch.number, number);
        if (launches[i].missed) device.missed_launch = number;
        uint64_t now = resident.launched_at + launches[i].old * SECOND;
        cr_assert(resident_poll(&resident, launches[i].wanted, now, &error));
        cr_expect_eq(mailbox.doorbells[PARK_DOORBELL] == number, launches[i].parked, "%u", number);
    }
}

Test(resident, has_as_much_local_memory_as_items_have_lately_needed) {
    enum { LEAST = 48 << 10, MORE = 200 << 10 };
    struct device device = {
        .driver = &(struct driver){.launch = launch_nothing, .poll = runs_until_it_ends},
        .target.local_bytes = LEAST};
    struct resident resident = {.device = &device, .mailbox = &mailbox};
    device.state = &resident.launch.number;
    struct error error;
    uint64_t now = clock_ns();
    cr_assert(resident_poll(&resident, true, now, &error));
    cr_expect(resident_claim_local(&resident, LEAST));
    cr_expect_not(resident_claim_local(&resident, MORE));
    cr_assert_eq(mailbox.ending = mailbox.doorbells[PARK_DOORBELL], 1);

    cr_assert(resident_poll(&resident, true, now, &error));
    cr_expect_eq(launched_local_bytes, MORE);
    for (int i = 0; i < 3; i++) {
        cr_expect(resident_claim_local(&resident, MORE));
        cr_assert(resident_poll(&resident, true, now += SECOND, &error));
    }
    cr_expect_eq(mailbox.doorbells[PARK_DOORBELL], 1);

    cr_assert(resident_poll(&resident, true, now += SECOND, &error));
    cr_assert_eq(mailbox.ending = mailbox.doorbells[PARK_DOORBELL], 2);
    cr_assert(resident_poll(&resident, true, now, &error));
    cr_expect_eq(launched_local_bytes, LEAST);
}

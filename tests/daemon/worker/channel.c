/* The host's side of a channel, with the test in the worker's place. */
#include "daemon/worker/channel.h"
#include "tests/protocol/expect.h"

static struct mailbox mailbox;
static struct channel_memory memory;
static struct channel channel = {.mailbox = &mailbox, .memory = &memory, .index = 3};

Test(channel, lays_an_item_across_the_end_of_the_ring_and_of_its_positions) {
    struct {
        struct item item;
        struct cell arguments[2];
    } written = {{.cells = sizeof written / sizeof(struct cell)}, {{1, 2}, {3, 4}}};
    const struct cell *ring = mailbox.rings[channel.index];
    channel.tail = mailbox.reports[channel.index].consumed = UINT32_MAX;
    uint32_t room = channel_room(&channel);
    channel_append(&channel, &written.item);
    cr_expect_arr_eq(ring + RING_CELLS - 1, &written, sizeof *ring);
    cr_expect_arr_eq(ring, (struct cell *)&written + 1, sizeof written - sizeof *ring);
    cr_expect_eq(channel_room(&channel), room - written.item.cells);
}

Test(channel, keeps_room_for_a_completion_when_it_is_full) {
    const struct device device = {.info.workgroups = 8, .target.threads = 1};
    while (channel_room(&channel) >= COPY_CELLS) channel_copy(&channel, &device, 1, 2, 1 << 24);
    channel_add_completion(&channel);
    cr_expect_leq(channel.tail, RING_CELLS);
    mailbox.reports[channel.index].consumed = channel.tail;
    cr_expect_gt(channel_room(&channel), RING_CELLS / 2);
}

Test(channel, shows_the_worker_items_and_cancels_only_when_it_rings) {
    const u64 *doorbell = &mailbox.doorbells[channel.index];
    channel_add_completion(&channel);
    channel.cancelled = true;
    cr_expect_eq(*doorbell, 0);
    channel_ring(&channel);
    cr_expect((u32)*doorbell == channel.tail && (*doorbell & DOORBELL_CANCEL));
    channel_reset(&channel);
    cr_expect((u32)*doorbell == channel.tail && !(*doorbell & DOORBELL_CANCEL));
}

Test(channel, never_takes_an_old_completion_for_the_one_that_reuses_its_slot) {
    channel_add_completion(&channel);
    memory.completions[0] = 77;
    cr_expect_eq(channel_completion(&channel, 0), 77);
    channel.completions = COMPLETIONS;
    cr_expect_eq(channel_completion(&channel, COMPLETIONS), 0);
    channel_add_completion(&channel);
    cr_expect_eq(channel_completion(&channel, COMPLETIONS), 0);
}

Test(channel, stages_data_in_one_piece_and_never_over_what_is_in_use) {
    uint32_t size = STAGING_BYTES / 8 * 3, offset;
    cr_assert(channel_stage(&channel, size, &offset) && offset == 0);
    uint64_t after_first = channel.staged;
    cr_assert(channel_stage(&channel, size, &offset) && offset == size);
    cr_assert(!channel_stage(&channel, size, &offset));
    channel.unstaged = after_first;
    cr_assert(channel_stage(&channel, size, &offset) && offset == 0);
    cr_expect(!channel_stage(&channel, 1, &offset));
}

Test(channel, reports_a_fault_once_and_never_to_the_next_session) {
    mailbox.reports[channel.index].fault = 5;
    cr_expect_eq(channel_take_fault(&channel), 5);
    cr_expect_eq(channel_take_fault(&channel), 0);
    channel_reset(&channel);
    cr_expect_eq(channel_take_fault(&channel), 0);
}

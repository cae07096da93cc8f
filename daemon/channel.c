#include "daemon/channel.h"

#include <string.h>

#include "daemon/cost.h"

uint32_t channel_room(const struct channel *channel) {
    /* The dispatcher copied those cells before any place could pass them. */
    uint32_t consumed =
        __atomic_load_n(&channel->mailbox->reports[channel->index].consumed, __ATOMIC_ACQUIRE);
    uint32_t room = RING_CELLS - (channel->tail - consumed);
    return room > RECEIPT_CELLS ? room - RECEIPT_CELLS : 0;
}

void channel_begin(struct channel *channel, uint16_t end_place) {
    channel->group_start = channel->tail;
    channel->earlier_place = channel->end_place;
    channel->end_place = end_place;
}

/* Some item of each group joins, so waiting for one group is waiting for all before it. */
void channel_join(const struct channel *channel, struct item *item) {
    bool in_order = channel->earlier_place == 1 && item->place == 0 && item->places == 1;
    item->wait_place = 0;
    item->wait_places = in_order ? 0 : channel->earlier_place;
    item->wait_distance = channel->tail - channel->group_start;
}

void channel_append(struct channel *channel, struct item *item) {
    if (channel->tail == channel->group_start &&
        (channel->earlier_place > 1 || channel->end_place > 1))
        item->flags |= ITEM_PUBLISH;
    struct cell *ring = channel->mailbox->rings[channel->index];
    uint32_t start = channel->tail % RING_CELLS, first = MIN(item->cells, RING_CELLS - start);
    memcpy(ring + start, item, first * sizeof *ring);
    if (first < item->cells)
        memcpy(ring, (struct cell *)item + first, (item->cells - first) * sizeof *ring);
    channel->tail += item->cells;
}

void channel_copy(struct channel *channel, const struct device *device, uint64_t target,
                  uint64_t source, uint64_t size) {
    uint32_t blocks = (uint32_t)DIVIDE_UP(size, COPY_BLOCK_BYTES);
    uint32_t places = cost_choose_places(device, NULL, blocks);
    struct {
        struct item item;
        uint64_t arguments[4];
    } copy = {{.cells = COPY_CELLS,
               .kind = ITEM_COPY,
               .places = (uint16_t)places,
               .blocks = blocks,
               .share = DIVIDE_UP(blocks, places),
               .stride = cost_choose_stride(&device->target, NULL, TIER_COMPILED)},
              {target, source, size}};
    _Static_assert(sizeof copy == COPY_CELLS * sizeof(struct cell), "callers make room for it");
    copy.item.stride_ns = (uint32_t)cost_of_blocks(&device->target, NULL, TIER_COMPILED,
                                                   MIN(copy.item.stride, copy.item.share));
    channel_begin(channel, (uint16_t)places);
    channel_join(channel, &copy.item);
    channel_append(channel, &copy.item);
}

void channel_add_receipt(struct channel *channel) {
    size_t slot = channel->receipts++ % RECEIPTS;
    channel->memory->receipts[slot] = 0;
    struct item item = {.cells = RECEIPT_CELLS,
                        .kind = ITEM_RECEIPT,
                        .places = 1,
                        .blocks = 1,
                        .share = 1,
                        .stride = 1,
                        .code = channel->memory_address + slot * sizeof(uint64_t)};
    channel_begin(channel, 1);
    channel_join(channel, &item);
    channel_append(channel, &item);
}

uint64_t channel_receipt(const struct channel *channel, uint64_t number) {
    if (number >= channel->receipts) return 0;
    /* Acquire: what the items before it wrote to staging, and their faults, come with it. */
    return __atomic_load_n(&channel->memory->receipts[number % RECEIPTS], __ATOMIC_ACQUIRE);
}

void channel_ring(struct channel *channel) {
    uint64_t *doorbell = &channel->mailbox->doorbells[channel->index];
    uint64_t word = channel->tail | (uint64_t)channel->turn_ns << 32 |
                    (channel->cancelled ? DOORBELL_CANCEL : 0);
    if (word != __atomic_load_n(doorbell, __ATOMIC_RELAXED))
        __atomic_store_n(doorbell, word, __ATOMIC_RELEASE);
}

bool channel_stage(struct channel *channel, uint32_t size, uint32_t *offset) {
    uint64_t start = channel->staged, length = ROUND_UP(size, 128UL);
    if (start % STAGING_BYTES + length > STAGING_BYTES) start = ROUND_UP(start, STAGING_BYTES);
    if (start + length - channel->unstaged > STAGING_BYTES) return false;
    *offset = (uint32_t)(start % STAGING_BYTES);
    channel->staged = start + length;
    return true;
}

uint64_t channel_take_fault(struct channel *channel) {
    uint64_t fault =
        __atomic_load_n(&channel->mailbox->reports[channel->index].fault, __ATOMIC_RELAXED);
    if (fault == channel->fault) return 0;
    return channel->fault = fault;
}

bool channel_take_lingering(struct channel *channel) {
    return __atomic_exchange_n(&channel->mailbox->lingering[channel->index], 0, __ATOMIC_RELAXED);
}

void channel_reset(struct channel *channel) {
    if (channel->fault)
        __atomic_store_n(&channel->mailbox->reports[channel->index].fault, 0, __ATOMIC_RELAXED);
    channel->fault = channel->staged = channel->unstaged = 0;
    channel->cancelled = false;
    channel_ring(channel);
}

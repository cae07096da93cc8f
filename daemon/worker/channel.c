#include "daemon/worker/channel.h"

#include <string.h>

#include "daemon/worker/cost.h"

uint32_t channel_consumed(const struct channel *channel) {
    /* The dispatcher copied those cells before any place could pass them. */
    return __atomic_load_n(&channel->mailbox->reports[channel->index].consumed, __ATOMIC_ACQUIRE);
}

uint32_t channel_room(const struct channel *channel) {
    uint32_t room = RING_CELLS - (channel->tail - channel_consumed(channel));
    return room > COMPLETION_CELLS ? room - COMPLETION_CELLS : 0;
}

/* Some item of each group joins, so waiting for one group is waiting for all before it. */
void channel_begin(struct channel *channel, uint16_t end_place) {
    channel->counted = channel->end_place > 1 || end_place > 1;
    channel->group_counter = channel->tail;
    if (channel->counted)
        channel_append(channel,
                       &(struct item){.cells = ITEM_CELLS, .counter_places = channel->end_place});
    channel->end_place = end_place;
}

void channel_await(const struct channel *channel, struct item *item, uint32_t position) {
    item->flags |= ITEM_WAITS;
    item->wait_counter = COUNTER_AT(position);
    item->wait_count = channel->counts[item->wait_counter];
}

void channel_join(const struct channel *channel, struct item *item) {
    if (channel->counted) channel_await(channel, item, channel->group_counter);
}

void channel_append(struct channel *channel, struct item *item) {
    struct cell *ring = channel->mailbox->rings[channel->index];
    uint32_t start = channel->tail % RING_CELLS, first = MIN(item->cells, RING_CELLS - start);
    memcpy(ring + start, item, first * sizeof *ring);
    if (first < item->cells)
        memcpy(ring, (struct cell *)item + first, (item->cells - first) * sizeof *ring);
    channel->counts[COUNTER_AT(channel->tail)] += item->counter_places;
    channel->tail += item->cells;
}

struct copy_item {
    struct item item;
    uint64_t target, source, size;
    _Alignas(struct cell) char data[INLINE_BYTES];
};
enum { BARE_COPY_CELLS = offsetof(struct copy_item, data) / sizeof(struct cell) };

static void append_alone(struct channel *channel, struct item *item) {
    channel_begin(channel, item->places);
    channel_join(channel, item);
    channel_append(channel, item);
}

static struct item single_block(enum item_kind kind, uint32_t cells) {
    return (struct item){
        .cells = (uint16_t)cells, .kind = kind, .places = 1, .blocks = 1, .share = 1, .chunk = 1};
}

static struct copy_item plan_copy(const struct device *device, struct copy copy) {
    struct copy_item planned = {single_block(ITEM_COPY, BARE_COPY_CELLS), copy.target, copy.source,
                                copy.size, ""};
    struct item *item = &planned.item;
    item->blocks = (uint32_t)DIVIDE_UP(copy.size, COPY_BLOCK_BYTES);
    item->places = (uint16_t)cost_choose_places(device, NULL, item->blocks, true);
    item->share = DIVIDE_UP(item->blocks, item->places);
    item->chunk = cost_choose_chunk(&device->target, NULL, TIER_COMPILED, 0);
    item->chunk_ns = (uint32_t)cost_of_blocks(&device->target, NULL, TIER_COMPILED,
                                              MIN(item->chunk, item->share));
    return planned;
}

void channel_copy(struct channel *channel, const struct device *device, uint64_t target,
                  uint64_t source, uint64_t size) {
    struct copy_item copy = plan_copy(device, (struct copy){target, source, size});
    append_alone(channel, &copy.item);
}

void channel_copy_together(struct channel *channel, const struct device *device,
                           const struct copy *copies, uint32_t count) {
    uint32_t places = device->info.workgroups, next = 0;
    if (count) channel_begin(channel, (uint16_t)places);
    for (uint32_t i = 0; i < count; i++) {
        struct copy_item copy = plan_copy(device, copies[i]);
        copy.item.place = (uint16_t)(next + copy.item.places <= places ? next : 0);
        next = copy.item.place + copy.item.places;
        channel_join(channel, &copy.item);
        channel_append(channel, &copy.item);
    }
}

bool channel_write(struct channel *channel, uint64_t target, const void *data, uint32_t size) {
    if (size > INLINE_BYTES || channel->tail % RING_CELLS + WRITE_CELLS > RING_CELLS) return false;
    uint32_t cells = BARE_COPY_CELLS + DIVIDE_UP(size, sizeof(struct cell));
    struct copy_item copy = {single_block(ITEM_COPY, cells), target, 0, size, ""};
    memcpy(copy.data, data, size);
    channel_begin(channel, 1);
    copy.source = channel->board_address + offsetof(struct copy_item, data) +
                  offsetof(struct board, rings[channel->index][channel->tail % RING_CELLS]);
    channel_join(channel, &copy.item);
    channel_append(channel, &copy.item);
    return true;
}

void channel_add_completion(struct channel *channel) {
    size_t slot = channel->completions++ % COMPLETIONS;
    struct item item = single_block(ITEM_COMPLETION, ITEM_CELLS);
    item.code = channel->memory_address + slot * sizeof(uint64_t);
    channel->memory->completions[slot] = 0;
    append_alone(channel, &item);
}

uint64_t channel_completion(const struct channel *channel, uint64_t number) {
    if (number >= channel->completions) return 0;
    /* Acquire: what the items before it wrote to staging, and their faults, come with it. */
    return __atomic_load_n(&channel->memory->completions[number % COMPLETIONS], __ATOMIC_ACQUIRE);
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

void channel_reset(struct channel *channel) {
    if (channel->fault)
        __atomic_store_n(&channel->mailbox->reports[channel->index].fault, 0, __ATOMIC_RELAXED);
    channel->fault = channel->staged = channel->unstaged = 0;
    channel->cancelled = false;
    channel_ring(channel);
}

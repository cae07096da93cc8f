/* The host's side of a channel: its ring of items, staging memory for data on its way in and out,
 * and completions. A completion is an item that waits for all before it and then tells the host. */
#ifndef UOPD_CHANNEL_H
#define UOPD_CHANNEL_H

#include "device/drivers/device.h"

enum { STAGING_BYTES = 1 << 20, COMPLETIONS = 4096, INLINE_BYTES = 256 };

/* The most that each takes of a ring, with the counter before it. */
enum {
    COMPLETION_CELLS = 2 * ITEM_CELLS,
    COPY_CELLS = 2 * ITEM_CELLS + 2,
    WRITE_CELLS = COPY_CELLS + INLINE_BYTES / 16
};

/* In host memory that the device sees. */
struct channel_memory {
    uint64_t completions[COMPLETIONS]; /* the device's time, or 0 */
    char staging[STAGING_BYTES];
};

struct channel {
    struct mailbox *mailbox;
    uint64_t mailbox_address, board_address;
    struct channel_memory *memory;
    uint64_t memory_address;
    unsigned index;

    uint32_t tail, turn_ns;
    bool cancelled;
    uint16_t end_place;        /* the places below this may still be at work on the latest group */
    bool counted;              /* a counter stands before that group, */
    uint32_t group_counter;    /* behind the item at this position */
    uint32_t counts[COUNTERS]; /* that each counter will reach */
    uint64_t completions;      /* how many were issued */
    uint64_t staged, unstaged; /* bytes of staging taken and given back, in all */
    uint64_t fault;            /* the last that was taken */
};

/* The position that every place has reached. */
uint32_t channel_consumed(const struct channel *channel);

/* How many cells can be appended, besides a completion. */
uint32_t channel_room(const struct channel *channel);

/* Starts a group of items, none of them placed at or beyond `end_place`. */
void channel_begin(struct channel *channel, uint16_t end_place);

/* Makes an item of this group wait for all earlier groups. */
void channel_join(const struct channel *channel, struct item *item);

/* Makes an item wait at the counter behind the item at `position`, in this group. */
void channel_await(const struct channel *channel, struct item *item, uint32_t position);

/* Appends an item, and the arguments that follow it. */
void channel_append(struct channel *channel, struct item *item);

/* Appends a group that is one copy. A `source` of 0 gives zeros. */
void channel_copy(struct channel *channel, const struct device *device, uint64_t target,
                  uint64_t source, uint64_t size);

struct copy {
    uint64_t target, source, size;
};

/* Appends a group of copies that run side by side, so none may touch what another writes. */
void channel_copy_together(struct channel *channel, const struct device *device,
                           const struct copy *copies, uint32_t count);

/* As channel_copy, with a few bytes that ride in the ring, which saves the device a trip to the
 * host. Returns false if they cannot. */
bool channel_write(struct channel *channel, uint64_t target, const void *data, uint32_t size);

void channel_add_completion(struct channel *channel);

/* The device's time at the nth completion, or 0 if it has not come that far. */
uint64_t channel_completion(const struct channel *channel, uint64_t number);

/* Shows the worker what was appended, and whether the channel is cancelled. */
void channel_ring(struct channel *channel);

/* Takes staging memory if there is room. It is given back by setting `unstaged` to what `staged`
 * was afterwards. */
bool channel_stage(struct channel *channel, uint32_t size, uint32_t *offset);

static inline uint64_t staging_address(const struct channel *channel, uint32_t offset) {
    return channel->memory_address + offsetof(struct channel_memory, staging) + offset;
}

/* Returns the report of a failed check that has not been taken before, or 0. */
uint64_t channel_take_fault(struct channel *channel);

/* Readies a channel that has no items left to run for its next stream. */
void channel_reset(struct channel *channel);

#endif

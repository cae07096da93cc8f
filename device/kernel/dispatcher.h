/* The dispatcher: the one workgroup that watches host memory. It copies new items to the board,
 * tells the host how much of each ring is free again, and decides when the launch ends. */
#ifndef UOPD_DISPATCHER_H
#define UOPD_DISPATCHER_H

#include "device/kernel/block.h"
#include "device/kernel/workgroup.h"

enum {
    ROLL_CLOSED = 1 << 30,
    ADMIT_CELLS = 4 * WINDOW_CELLS, /* at a time, so that a long batch starts before it is all in */
};

DEVICE GLOBAL struct board *board_of(const LOCAL struct workgroup *self) {
    return global_at(struct board, self->launch.board);
}
DEVICE GLOBAL struct mailbox *mailbox_of(const LOCAL struct workgroup *self) {
    return global_at(struct mailbox, self->launch.mailbox);
}

/* Waits a little for the other workgroups, and goes on without those that are not resident. */
DEVICE void call_roll(LOCAL struct workgroup *self) {
    GLOBAL struct board *board = board_of(self);
    GLOBAL u32 *arrivals = &board->arrivals[self->launch.number % 2];
    u64 now = self->launched_at = self->busy_at = clock_ns();
    for (; load_relaxed(arrivals) < self->launch.workgroups; relax())
        if (clock_ns() - now > self->launch.roll_call_ns) break;
    u32 present = fetch_add(arrivals, (u32)ROLL_CLOSED);
    board->arrivals[(self->launch.number + 1) % 2] = 0;
    store_release(&board->doorbells[ATTENTION], 0UL);
    store_release(&board->roll, (u64)self->launch.number << 32 | present);
}

DEVICE void admit_items(LOCAL struct workgroup *self, u32 channel) {
    u64 doorbell = self->doorbells[channel];
    u32 start = (u32)self->mirrored[channel], count = (u32)doorbell - start;
    if (count > ADMIT_CELLS) count = ADMIT_CELLS;
    EACH_INDEX (i, count)
        copy_cell(&board_of(self)->rings[channel][(start + i) % RING_CELLS],
                  &mailbox_of(self)->rings[channel][(start + i) % RING_CELLS]);
    barrier();
    if (thread_index() == 0) {
        self->mirrored[channel] = doorbell >> 32 << 32 | (start + count);
        store_release(&board_of(self)->doorbells[channel], self->mirrored[channel]);
        self->active |= 1U << channel;
        self->cancelled &= ~(1U << channel);
        self->cancelled |= (u32)((doorbell & DOORBELL_CANCEL) != 0) << channel;
    }
    barrier();
}

DEVICE void retire_items(LOCAL struct workgroup *self, u32 channel) {
    u32 tail = (u32)self->mirrored[channel];
    EACH_INDEX (place, self->launch.places) {
        u32 lag = tail - load_polled(&board_of(self)->progress[channel][place]);
        if (lag) local_max(&self->lag, lag);
    }
    barrier();
    if (thread_index() == 0) {
        if (self->consumed[channel] != tail - self->lag) {
            /* The places have read these cells, which may now be written. The barrier has waited
             * for every thread's poll, so one acquire serves them all. */
            acquire_polled();
            self->consumed[channel] = tail - self->lag;
            host_store_relaxed(&mailbox_of(self)->reports[channel].consumed, tail - self->lag);
            store_release(&board_of(self)->consumed[channel], tail - self->lag);
        }
        if (self->lag == 0) self->active &= ~(1U << channel);
        self->lag = 0;
    }
    barrier();
}

/* A launch is short-lived: the host starts another for as long as it is alive and has work. That
 * is its heartbeat, and keeps the worker well within any driver's lock-up timeout. */
DEVICE void draw_attention(LOCAL struct workgroup *self, flag parking) {
    u64 now = clock_ns(), attention = self->active;
    if (self->active) self->busy_at = now;
    if (self->active & self->cancelled) attention |= ATTENTION_CANCEL;
    if (parking || now - self->busy_at > self->launch.idle_ns ||
        now - self->launched_at > self->launch.lifetime_ns) {
        attention |= ATTENTION_LEAVE;
        host_store_release(&mailbox_of(self)->ending, self->launch.number);
    }
    if (attention != self->attention)
        store_release(&board_of(self)->doorbells[ATTENTION], attention);
    self->attention = attention;
}

/* Returns whether the launch goes on. */
DEVICE flag dispatch(LOCAL struct workgroup *self) {
    GLOBAL struct mailbox *mailbox = mailbox_of(self);
    flag parking = 0;
    EACH_INDEX (channel, CHANNELS + 1) { /* all in one trip to the host */
        u64 word = host_load_polled(&mailbox->doorbells[channel]);
        if (channel == PARK_DOORBELL) {
            parking = word == self->launch.number;
        } else if (word != self->mirrored[channel]) {
            host_acquire_polled(); /* the new items, and what they copy from */
            self->doorbells[channel] = word;
            local_or(&self->changed, 1U << channel);
        }
    }
    parking = any_thread(parking);
    u32 changed = self->changed, active = self->active;
    barrier();
    for (; changed; changed &= changed - 1) admit_items(self, lowest_bit(changed));
    for (; active; active &= active - 1) retire_items(self, lowest_bit(active));
    if (thread_index() == 0) {
        self->changed = 0;
        draw_attention(self, parking);
    }
    barrier();
    return !(self->attention & ATTENTION_LEAVE);
}

#endif

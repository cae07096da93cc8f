/* The worker: what every workgroup of the resident kernel runs. abi.h tells the scheme.
 *
 * All of a workgroup's threads take every branch here together. So a decision rests only on local
 * memory read after a barrier, or on a vote. */
#ifndef UOPD_WORKER_H
#define UOPD_WORKER_H

#include "device/kernel/copy.h"
#include "device/kernel/dispatcher.h"
#include "device/kernel/interpreter.h"

enum { POLLS = 16 }; /* of a dependency, before looking for other work */

/* Each generation defines this, to call the program that `item->code` names. */
LIGHT_CALL EXPORT u32 run_compiled(PROGRAM_PARAMETERS);

/* A workgroup's turn at one place of one channel. */
struct turn {
    LOCAL struct workgroup *self;
    u32 channel, place;
    u32 position, resume; /* as on the board */
    i32 time_left;        /* nanoseconds, by the host's estimates */
    flag owes;            /* it has passed an ITEM_PUBLISH since it last published */
};

DEVICE flag wanted_elsewhere(const struct turn *turn) {
    u64 others = ~(1UL << turn->channel);
    return turn->self->has_other_duties ||
           any_thread(thread_index() == 0 &&
                      (load_relaxed(&board_of(turn->self)->doorbells[ATTENTION]) & others));
}

/* A barrier has followed the last block, so this releases all the workgroup's stores. It falls to
 * the last thread, because the first ones are about to poll. */
DEVICE void publish(struct turn *turn) {
    if (thread_index() == WORKGROUP_THREADS - 1)
        store_release(&board_of(turn->self)->progress[turn->channel][turn->place], turn->position);
    turn->owes = 0;
}

/* Returns false if the item is not ready and the workgroup has something else to do. */
DEVICE flag await_item(const struct turn *turn, const LOCAL struct item *item) {
    GLOBAL u32 *progress = board_of(turn->self)->progress[turn->channel];
    u32 needed = turn->position - item->wait_distance;
    for (;; relax()) {
        flag late = 0;
        EACH_INDEX (i, item->wait_places) {
            u32 place = item->wait_place + i, polls = POLLS;
            if (place == turn->place) continue;
            while ((i32)(load_acquire(&progress[place]) - needed) < 0 && --polls) continue;
            late |= !polls;
        }
        if (!any_thread(late)) return 1;
        if (wanted_elsewhere(turn)) return 0;
    }
}

DEVICE void run_blocks_of(const struct turn *turn, const LOCAL struct item *item, u32 first,
                          u32 end) {
    GLOBAL struct mailbox *mailbox = mailbox_of(turn->self);
    LOCAL u8 *local = (LOCAL u8 *)(turn->self + 1);
    u64 doorbell = (u64)&mailbox->doorbells[turn->channel];
    u32 fault = 0;
    if (item->kind == ITEM_COMPILED) {
        fault = run_compiled(PROGRAM_ARGUMENTS);
    } else if (item->kind == ITEM_INTERPRETED) {
        fault = interpret(PROGRAM_ARGUMENTS);
    } else if (item->kind == ITEM_COPY) {
        copy_blocks(item, first, end);
    } else if (thread_index() == 0) {
        host_store_release(global_at(u64, item->code), clock_ns());
        wake_host();
    }
    report_fault((u64)&mailbox_of(turn->self)->reports[turn->channel].fault, turn->position, fault);
    barrier();
}

/* Runs what is left of this place's share, and returns whether that is done. */
DEVICE flag run_share(struct turn *turn, const LOCAL struct item *item) {
    u32 start = (turn->place - item->place) * item->share;
    u32 end = start + item->share < item->blocks ? start + item->share : item->blocks;
    for (u32 first = start + turn->resume; first < end; first += item->stride) {
        if (turn->time_left <= 0) {
            turn->resume = first - start;
            if (wanted_elsewhere(turn)) return 0;
            turn->time_left = (i32)DOORBELL_TURN_NS(turn->self->doorbells[turn->channel]);
        }
        run_blocks_of(turn, item, first, end - first < item->stride ? end : first + item->stride);
        turn->time_left -= (i32)item->stride_ns;
    }
    return 1;
}

DEVICE void trace_item(LOCAL struct workgroup *self, const LOCAL struct item *item) {
    if (!self->launch.trace_logs) return;
    GLOBAL struct trace_log *log =
        global_at(struct trace_log, self->launch.trace_logs) + self->seat;
    if (!self->traced) self->traced = (u32)log->count;
    if (self->traced == TRACE_EVENTS) return;
    GLOBAL struct trace_event *event = &log->events[self->traced++];
    event->code = item->code, event->reached = self->reached_at;
    event->started = self->started_at, event->ended = clock_ns();
    log->count = self->traced;
}

/* Returns whether the place may pass the item. */
DEVICE flag run_item(struct turn *turn, const LOCAL struct item *item) {
    flag tracing = (item->flags & ITEM_TRACED) && thread_index() == 0;
    if (tracing) turn->self->reached_at = clock_ns();
    if (turn->owes) publish(turn);
    if (item->wait_places && !await_item(turn, item)) return 0;
    if ((item->flags & ITEM_CANCELLABLE) &&
        (turn->self->doorbells[turn->channel] & DOORBELL_CANCEL))
        return 1;
    if (tracing) turn->self->started_at = clock_ns();
    flag done = run_share(turn, item);
    if (tracing) trace_item(turn->self, item);
    return done;
}

/* Reads the next part of the ring and walks the whole items in it. Returns whether to go on. */
DEVICE flag walk_window(struct turn *turn, u32 tail) {
    LOCAL struct workgroup *self = turn->self;
    u32 cells = tail - turn->position < WINDOW_CELLS ? tail - turn->position : WINDOW_CELLS, at = 0;
    barrier();
    EACH_INDEX (i, cells)
        copy_cell(&self->window[i],
                  &board_of(self)->rings[turn->channel][(turn->position + i) % RING_CELLS]);
    barrier();
    while (at < cells) {
        const LOCAL struct item *item = (const LOCAL struct item *)&self->window[at];
        if (at + item->cells > cells) break;
        turn->owes |= item->flags & ITEM_PUBLISH;
        if (turn->place - item->place < item->places && !run_item(turn, item)) return 0;
        turn->resume = 0;
        turn->position += item->cells;
        at += item->cells;
    }
    return at != 0;
}

/* Returns whether the place has caught up with the channel's tail. */
DEVICE flag take_turn(LOCAL struct workgroup *self, u32 channel, u32 place) {
    GLOBAL struct board *board = board_of(self);
    u64 doorbell = self->doorbells[channel];
    struct turn turn = {self,
                        channel,
                        place,
                        load_relaxed(&board->progress[channel][place]),
                        board->resume[channel][place],
                        (i32)DOORBELL_TURN_NS(doorbell),
                        0};
    while (turn.position != (u32)doorbell && walk_window(&turn, (u32)doorbell)) continue;
    barrier();
    if (thread_index() == WORKGROUP_THREADS - 1)
        board_of(self)->resume[channel][place] = turn.resume;
    publish(&turn);
    return turn.position == (u32)self->doorbells[channel];
}

/* Gives each channel that has work a turn. Returns whether the launch goes on. */
DEVICE flag serve_channels(LOCAL struct workgroup *self) {
    flag leaving = 0;
    EACH_INDEX (channel, CHANNELS + 1) {
        u64 word = load_acquire(&board_of(self)->doorbells[channel]);
        if (channel == ATTENTION) {
            leaving = (word & ATTENTION_LEAVE) != 0;
        } else if ((u32)word != self->seen[channel]) {
            self->doorbells[channel] = word;
            local_or(&self->due, 1U << channel);
        }
    }
    if (any_thread(leaving)) return 0;
    if (!self->due) relax();
    for (u32 due = self->due; due; due &= due - 1) {
        u32 channel = lowest_bit(due), seats = self->seats;
        flag caught_up = 1;
        for (u32 place = (self->seat + seats - channel % seats) % seats;
             place < self->launch.places; place += seats)
            caught_up &= take_turn(self, channel, place);
        if (caught_up && thread_index() == 0) self->seen[channel] = (u32)self->doorbells[channel];
    }
    barrier();
    if (thread_index() == 0) self->due = 0;
    barrier();
    return 1;
}

/* Answers the roll call. Workgroups take the seats from the last to arrive, so that the dispatcher
 * has one only if there are no more workgroups than places. */
DEVICE void take_seat(LOCAL struct workgroup *self) {
    GLOBAL struct board *board = board_of(self);
    self->arrival = fetch_add(&board->arrivals[self->launch.number % 2], 1U);
    if (self->arrival >= ROLL_CLOSED) return;
    if (self->arrival == 0) call_roll(self);
    u64 roll;
    while ((roll = load_acquire(&board->roll)) >> 32 != self->launch.number) relax();
    u32 present = (u32)roll, places = self->launch.places;
    self->seat = present - 1 - self->arrival;
    self->seats = present < places ? present : places;
    self->has_other_duties = self->arrival == 0 || self->seats < places;
}

/* Picks up where the last launch left off. */
DEVICE void recall_channels(LOCAL struct workgroup *self) {
    EACH_INDEX (channel, CHANNELS) {
        u64 doorbell = self->mirrored[channel] = load_relaxed(&board_of(self)->doorbells[channel]);
        u32 consumed = self->consumed[channel] = self->seen[channel] =
            load_relaxed(&board_of(self)->consumed[channel]);
        if (consumed != (u32)doorbell) local_or(&self->active, 1U << channel);
        if (doorbell & DOORBELL_CANCEL) local_or(&self->cancelled, 1U << channel);
    }
    barrier();
}

/* `self` is followed by the programs' local memory. */
DEVICE void work(LOCAL struct workgroup *self, const struct launch *launch) {
    clear_local((LOCAL u8 *)self, sizeof *self, WORKGROUP_THREADS);
    for (u32 i = 0; thread_index() == 0 && i < sizeof *launch / sizeof(u64); i++)
        ((LOCAL u64 *)&self->launch)[i] = ((const u64 *)launch)[i];
    barrier();
    if (thread_index() == 0) take_seat(self);
    barrier();
    if (self->arrival >= ROLL_CLOSED) return;
    recall_channels(self);
    while (self->arrival != 0 || dispatch(self))
        if (self->seat < self->seats && !serve_channels(self)) break;
}

#ifndef TARGET_CPU
KERNEL(GPU_THREADS) void worker(const struct launch launch) {
    work((LOCAL struct workgroup *)local_memory(), &launch);
}
#endif

#endif

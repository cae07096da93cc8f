/* The worker: what every workgroup of the resident kernel runs. abi.h tells the scheme.
 *
 * All of a workgroup's threads take every branch here together. So a decision rests only on local
 * memory read after a barrier, or on a vote.
 *
 * A wait reads its word with `load_polled`, and calls `acquire_polled` once it has seen what it
 * waited for. Together they are an acquire, and each target puts the ordering in the cheaper. */
#ifndef UOPD_WORKER_H
#define UOPD_WORKER_H

#include "device/kernel/copy.h"
#include "device/kernel/dispatcher.h"
#include "device/kernel/interpreter.h"
#include "device/kernel/prefetcher.h"

enum { POLLS = 32 }; /* of a counter, before looking for other work */

#ifdef CALL_BY_TABLE
extern "C" __constant__ program_entry entries[]; /* each generation defines this */
#else
/* Each generation defines this, to call the program that `item->code` names. */
EXPORT u32 run_compiled(PROGRAM_PARAMETERS);
#endif

DEVICE u32 position_of(const LOCAL struct workgroup *self, const LOCAL struct item *item) {
    return self->turn.position + (u32)((const LOCAL struct cell *)item - self->window);
}

DEVICE flag wanted_elsewhere(const LOCAL struct workgroup *self) {
    u64 others = ~(1UL << self->turn.channel);
    return self->has_other_duties ||
           any_thread(thread_index() == 0 &&
                      (load_relaxed(&board_of(self)->doorbells[ATTENTION]) & others));
}

/* One thread polls the counter that an item waits for, and prefetches between polls. Returns how
 * many polls it had left when the item became ready. */
DEVICE u32 poll_item(LOCAL struct workgroup *self, const LOCAL struct item *item) {
    GLOBAL u32 *count = &global_at(struct counter, self->turn.counters)[item->wait_counter].count;
    u32 full = item->wait_count, polls = POLLS;
    flag prefetching = item->prefetches != 0;
    if (prefetching) start_prefetching(self, item);
    do prefetching = prefetching && prefetch_more(self, PREFETCH_PIECE_BYTES);
    while ((i32)(load_polled(count) - full) < 0 && --polls);
    if (polls) acquire_polled(); /* the stores of the places that have counted */
    if (prefetching) prefetch_more(self, 2 * PREFETCH_PIECE_BYTES); /* while the program starts */
    return polls;
}

/* Returns false if the item is not ready and the workgroup has something else to do. */
DEVICE flag await_item(LOCAL struct workgroup *self, const LOCAL struct item *item) {
    for (;;) {
        if (!any_thread(thread_index() == 0 && !poll_item(self, item))) return 1;
        relax();
        if (wanted_elsewhere(self)) return 0;
    }
}

DEVICE_CALL void note_fault(const LOCAL struct workgroup *self, const LOCAL struct item *item,
                            u32 fault) {
    report_fault((u64)&mailbox_of(self)->reports[self->turn.channel].fault, position_of(self, item),
                 fault);
}

DEVICE void run_program(LOCAL struct workgroup *self, const LOCAL struct item *item, u32 first,
                        u32 end) {
    LOCAL u8 *local = (LOCAL u8 *)(self + 1);
    LOCAL struct pause *pause = &self->pause;
#ifdef CALL_BY_TABLE
    u32 fault;
    LIGHT_CALL fault = entries[(u32)item->code](PROGRAM_ARGUMENTS);
#else
    u32 fault = run_compiled(PROGRAM_ARGUMENTS);
#endif
    if (fault) note_fault(self, item, fault);
}

DEVICE void run_chunk(LOCAL struct workgroup *self, const LOCAL struct item *item, u32 first,
                      u32 end) {
    if (item->kind == ITEM_COMPILED) {
        run_program(self, item, first, end);
    } else if (item->kind == ITEM_INTERPRETED) {
        u32 fault = interpret(item, (LOCAL u8 *)(self + 1), first, end, &self->pause);
        if (fault) note_fault(self, item, fault);
    } else if (item->kind == ITEM_COPY) {
        copy_blocks(item, first, end);
    } else if (thread_index() == 0) {
        host_store_release(global_at(u64, item->code), clock_ns());
        wake_host();
    }
    barrier();
}

DEVICE_CALL void allow_pause(LOCAL struct workgroup *self, const LOCAL struct item *item,
                             flag resumes) {
    const LOCAL struct cell *room = (const LOCAL struct cell *)item + item->cells - 1;
    LOCAL struct pause *pause = &self->pause;
    barrier();
    if (thread_index() == 0) {
        pause->memory = room->low + self->turn.place * room->high;
        pause->attention = (u64)&board_of(self)->doorbells[ATTENTION];
        pause->others = self->has_other_duties ? ~0UL : ~(1UL << self->turn.channel);
        pause->slice_ops = WORKGROUP_THREADS > 1 ? GPU_SLICE_OPS : CPU_SLICE_OPS;
        /* A CPU's dispatcher pauses after every slice, and a SIMD group has much to save. */
        if (WORKGROUP_THREADS == 1 && item->kind == ITEM_COMPILED) pause->slice_ops *= 8;
        pause->resumes = resumes, pause->paused = 0;
    }
    barrier();
}

/* Runs what is left of blocks [first, end), a chunk at a time. Returns the time then left in the
 * turn, or 0 if the turn ended before the blocks did. */
DEVICE i32 run_share(LOCAL struct workgroup *self, const LOCAL struct item *item, u32 first,
                     u32 end, i32 time_left) {
    u64 doorbell = self->doorbells[self->turn.channel];
    u32 position = position_of(self, item),
        done = self->turn.resume >> 32 == position ? (u32)self->turn.resume : 0;
    GLOBAL u64 *resume = &board_of(self)->resume[self->turn.channel][self->turn.place];
    if (done && thread_index() == 0) *resume = 0;
    if (doorbell & DOORBELL_CANCEL) { /* with no time left, every item comes this way */
        if (item->flags & ITEM_CANCELLABLE) return -1;
        time_left = 1;
    }
    for (u32 start; (start = first + (done & ~RESUME_PAUSED)) < end;) {
        if (time_left <= 0 && wanted_elsewhere(self)) {
            if (thread_index() == 0) *resume = (u64)position << 32 | done;
            return 0;
        }
        if (time_left <= 0) time_left = (i32)DOORBELL_TURN_NS(doorbell);
        u32 stop = end - start < item->chunk ? end : start + item->chunk;
        if (item->flags & ITEM_PAUSES) allow_pause(self, item, (done & RESUME_PAUSED) != 0);
        run_chunk(self, item, start, stop);
        flag paused = (item->flags & ITEM_PAUSES) && self->pause.paused;
        done = paused ? (self->pause.paused - 1 - first) | RESUME_PAUSED : stop - first;
        time_left = paused ? 0 : time_left - (i32)item->chunk_ns;
    }
    return time_left > 0 && !(doorbell & DOORBELL_CANCEL) ? time_left : -1;
}

DEVICE_CALL void trace_item(LOCAL struct workgroup *self, const LOCAL struct item *item,
                            flag finished) {
    if (!self->launch.trace_logs) return;
    u64 now = clock_ns();
    GLOBAL struct trace_log *log =
        global_at(struct trace_log, self->launch.trace_logs) + self->seat;
    if (!self->traced) self->traced = (u32)log->count;
    if (self->traced == TRACE_EVENTS) return;
    GLOBAL struct trace_event *event = &log->events[self->traced++];
    event->code = item->code | (finished ? 0 : TRACE_UNFINISHED), event->reached = self->reached_at;
    event->started = self->started_at, event->ended = now;
    log->count = self->traced;
}

/* Runs the item's `nth` share, and returns as run_share does. Most items are a few hundred
 * nanoseconds of work, so every instruction on the way to run_program counts. */
DEVICE i32 run_item(LOCAL struct workgroup *self, const LOCAL struct item *item, u32 flags, u32 nth,
                    i32 time_left) {
    flag tracing = (flags & ITEM_TRACED) && thread_index() == 0;
    u32 first = nth * item->share;
    u32 end = first + item->share < item->blocks ? first + item->share : item->blocks;
    if (tracing) self->reached_at = self->started_at = clock_ns();
    if (flags & ITEM_WAITS) {
        if (!await_item(self, item)) return 0;
        if (tracing) self->started_at = clock_ns();
    }
    if ((flags & ITEM_QUICK) && time_left > (i32)item->chunk_ns) {
        time_left -= (i32)item->chunk_ns;
        run_program(self, item, first, end);
        barrier();
    } else {
        time_left = run_share(self, item, first, end, time_left);
    }
    if (tracing) trace_item(self, item, time_left != 0);
    return time_left;
}

/* Walks the whole items among the window's first `cells`, and returns how many cells it passed.
 * `time_left` is in nanoseconds, by the host's estimates, and becomes 0 when the turn is over. */
DEVICE u32 walk_window(LOCAL struct workgroup *self, u32 place, u32 cells, i32 *time_left) {
    u32 at = 0;
    while (at < cells) {
        const LOCAL struct item *item = (const LOCAL struct item *)&self->window[at];
        u32 next = at + item->cells, nth = place - item->place;
        flag counts = place - item->counter_place < item->counter_places;
        if (next > cells) break;
        if (nth < item->places &&
            !(*time_left = run_item(self, item, item->flags, nth, *time_left)))
            break;
        /* A barrier has followed the last block, so this releases all the workgroup's stores. It
         * falls to the last thread, because the first is about to poll. */
        if (counts && thread_index() == WORKGROUP_THREADS - 1)
            add_release(&global_at(struct counter,
                                   self->turn.counters)[COUNTER_AT(self->turn.position + at)]
                             .count,
                        1U);
        at = next;
    }
    return at;
}

/* Returns whether the place has caught up with the channel's tail. */
DEVICE flag take_turn(LOCAL struct workgroup *self, u32 channel, u32 place) {
    GLOBAL struct board *board = board_of(self);
    GLOBAL u32 *progress = &board->progress[channel][place];
    u64 doorbell = self->doorbells[channel];
    flag remembered = self->seats == self->launch.places;
    u32 tail = (u32)doorbell,
        position = remembered ? self->positions[channel] : load_relaxed(progress);
    i32 time_left = doorbell & DOORBELL_CANCEL ? -1 : (i32)DOORBELL_TURN_NS(doorbell);
    for (u32 passed = 1; position != tail && passed && time_left; position += passed) {
        u32 cells = tail - position < WINDOW_CELLS ? tail - position : WINDOW_CELLS;
        EACH_INDEX (i, cells)
            copy_cell(&self->window[i], &board->rings[channel][(position + i) % RING_CELLS]);
        if (thread_index() == WORKGROUP_THREADS - 1) {
            LOCAL struct turn *turn = &self->turn;
            turn->channel = channel, turn->place = place, turn->position = position;
            turn->resume = board->resume[channel][place];
            turn->counters = (u64)board->counters[channel];
        }
        barrier();
        passed = walk_window(self, place, cells, &time_left);
        barrier();
        if (thread_index() == WORKGROUP_THREADS - 1) { /* the dispatcher may now reuse the cells */
            self->positions[channel] = position + passed;
            store_release(progress, position + passed);
        }
    }
    return position == tail;
}

/* Gives each channel that has work a turn. Returns whether the launch goes on. */
DEVICE flag serve_channels(LOCAL struct workgroup *self) {
    flag leaving = 0;
    EACH_INDEX (channel, CHANNELS + 1) {
        u64 word = load_polled(&board_of(self)->doorbells[channel]);
        if (channel == ATTENTION) {
            leaving = (word & ATTENTION_LEAVE) != 0;
        } else if ((u32)word != self->seen[channel]) {
            /* The new items, once: a channel that waits comes this way again and again. */
            if (word != self->doorbells[channel]) acquire_polled();
            self->doorbells[channel] = word;
            local_or(&self->due, 1U << channel);
        }
    }
    if (any_thread(leaving)) return 0;
    if (!self->due) relax();
    u32 channel = self->last_served;
    for (u32 due = self->due; due; due ^= 1U << channel) {
        /* The one that has just had a turn comes last. */
        u32 later = due >> channel >> 1, seats = self->seats;
        channel = later ? channel + 1 + lowest_bit(later) : lowest_bit(due);
        flag caught_up = 1;
        for (u32 place = (self->seat + seats - channel % seats) % seats;
             place < self->launch.places; place += seats)
            caught_up &= take_turn(self, channel, place);
        if (caught_up && thread_index() == 0) self->seen[channel] = (u32)self->doorbells[channel];
    }
    barrier();
    if (thread_index() == 0) self->due = 0, self->last_served = channel;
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
    while ((roll = load_polled(&board->roll)) >> 32 != self->launch.number) relax();
    acquire_polled(); /* or the last launch's call to leave might still be seen */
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
        u32 place = (self->seat + self->seats - channel % self->seats) % self->seats;
        self->positions[channel] = load_relaxed(&board_of(self)->progress[channel][place]);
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

/* A workgroup's own state, in its local memory. */
#ifndef UOPD_WORKGROUP_H
#define UOPD_WORKGROUP_H

#include "device/kernel/abi.h"

/* A workgroup's turn at one place of one channel. */
struct turn {
    u32 channel, place;
    u32 position; /* of the window */
    u64 resume;   /* as on the board */
    u64 counters; /* an address */
};

/* How far a waiting workgroup has come through an item's prefetches. */
struct prefetcher {
    u64 at;
    u32 left, allowed; /* bytes: of this prefetch, and for those that follow */
    u32 next, end;     /* cells of the window */
};

struct __attribute__((aligned(128))) workgroup {
    struct cell window[WINDOW_CELLS]; /* the part of a ring that it is walking */
    struct turn turn;
    struct pause pause;
    struct prefetcher prefetcher;
    struct launch launch;
    u32 arrival;             /* 0 is the dispatcher */
    u32 seat, seats;         /* it serves place p of channel c if (p + c) % seats == seat */
    u32 has_other_duties;    /* it is the dispatcher, or serves several places of a channel */
    u32 due;                 /* a mask of the channels that have items it has not seen */
    u32 last_served;         /* channel */
    u32 positions[CHANNELS]; /* of its place, if it has only one */
    u32 seen[CHANNELS];      /* the tail up to which all its places have come */
    u64 doorbells[CHANNELS];
    u32 traced; /* events in its log */
    u64 reached_at, started_at;

    /* The dispatcher's. */
    u32 changed, active, cancelled; /* masks of channels */
    u32 lag, consumed[CHANNELS];
    u64 mirrored[CHANNELS]; /* the board's doorbells */
    u64 attention, launched_at, busy_at;
};

#endif

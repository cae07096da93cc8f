/* Keeps memory busy while a workgroup waits, by having its share of the next weights cached.
 *
 * It asks for a piece after each poll. A busy memory answers polls more slowly, so the pace follows
 * what memory has to spare, and the work that is waited for is not held up.
 *
 * Its state is in local memory: held in registers across the polls, it hangs NVRTC up to 13.0. */
#ifndef UOPD_FETCHER_H
#define UOPD_FETCHER_H

#include "device/kernel/workgroup.h"

enum { FETCH_PIECE_BYTES = 16 << 10 };

DEVICE void open_sweep(LOCAL struct workgroup *self) {
    LOCAL struct fetcher *fetcher = &self->fetcher;
    const LOCAL struct sweep *sweep = (const LOCAL struct sweep *)&self->window[fetcher->next++];
    u32 nth = self->turn.place - sweep->place, bytes = nth < sweep->places ? sweep->pitch : 0;
    fetcher->at = sweep->address + (u64)nth * sweep->pitch;
    fetcher->left = bytes < fetcher->allowed ? bytes : fetcher->allowed;
    fetcher->allowed -= fetcher->left;
}

/* It goes on from where the workgroup's last wait left off, if that is in one of the sweeps. */
DEVICE void start_fetching(LOCAL struct workgroup *self, const LOCAL struct item *item) {
    LOCAL struct fetcher *fetcher = &self->fetcher;
    u32 end = (u32)((const LOCAL struct cell *)item - self->window) + item->cells;
    u64 fetched = fetcher->at;
    fetcher->next = end - item->sweeps, fetcher->end = end, fetcher->allowed = FETCH_AHEAD_BYTES;
    while (fetcher->next < end) {
        open_sweep(self);
        u64 done = fetched - fetcher->at;
        if (done > fetcher->left) continue;
        fetcher->at = fetched, fetcher->left -= (u32)done;
        return;
    }
    fetcher->next = end - item->sweeps, fetcher->left = 0, fetcher->allowed = FETCH_AHEAD_BYTES;
}

/* Returns whether there may be more. */
DEVICE flag fetch_more(LOCAL struct workgroup *self, u32 bytes) {
    LOCAL struct fetcher *fetcher = &self->fetcher;
    if (!fetcher->left && fetcher->next < fetcher->end) open_sweep(self);
    if (bytes > fetcher->left) bytes = fetcher->left;
    if (bytes) prefetch_bytes(fetcher->at, bytes);
    fetcher->at += bytes, fetcher->left -= bytes;
    return fetcher->left || fetcher->next < fetcher->end;
}

#endif

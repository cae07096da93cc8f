/* The prefetcher keeps memory busy while a workgroup waits, by bringing the workgroup's share of
 * the next weights into the cache.
 *
 * It asks for a piece after each poll. A busy memory answers polls more slowly, so the pace follows
 * what memory has to spare, and the work that is waited for is not held up.
 *
 * Its state is in local memory: held in registers across the polls, it hangs NVRTC up to 13.0. */
#ifndef UOPD_PREFETCHER_H
#define UOPD_PREFETCHER_H

#include "device/kernel/workgroup.h"

enum { PREFETCH_PIECE_BYTES = 16 << 10 };

/* Moves on to the item's next prefetch, and finds this place's share of it. */
DEVICE void open_prefetch(LOCAL struct workgroup *self) {
    LOCAL struct prefetcher *prefetcher = &self->prefetcher;
    const LOCAL struct prefetch *prefetch =
        (const LOCAL struct prefetch *)&self->window[prefetcher->next++];
    u32 nth = self->turn.place - prefetch->place;
    u32 bytes = nth < prefetch->places ? prefetch->pitch : 0;
    prefetcher->at = prefetch->address + (u64)nth * prefetch->pitch;
    prefetcher->left = bytes < prefetcher->allowed ? bytes : prefetcher->allowed;
    prefetcher->allowed -= prefetcher->left;
}

/* Resumes where the workgroup's last wait left off, if that is inside one of this item's
 * prefetches. Otherwise it starts from the first. */
DEVICE void start_prefetching(LOCAL struct workgroup *self, const LOCAL struct item *item) {
    LOCAL struct prefetcher *prefetcher = &self->prefetcher;
    u32 end = (u32)((const LOCAL struct cell *)item - self->window) + item->cells;
    u64 reached = prefetcher->at;
    prefetcher->next = end - item->prefetches;
    prefetcher->end = end;
    prefetcher->allowed = MAX_PREFETCH_BYTES;
    while (prefetcher->next < end) {
        open_prefetch(self);
        u64 done = reached - prefetcher->at;
        if (done > prefetcher->left) continue;
        prefetcher->at = reached, prefetcher->left -= (u32)done;
        return;
    }
    prefetcher->next = end - item->prefetches;
    prefetcher->left = 0;
    prefetcher->allowed = MAX_PREFETCH_BYTES;
}

/* Prefetches up to `bytes` more, and returns whether any may be left. */
DEVICE flag prefetch_more(LOCAL struct workgroup *self, u32 bytes) {
    LOCAL struct prefetcher *prefetcher = &self->prefetcher;
    if (!prefetcher->left && prefetcher->next < prefetcher->end) open_prefetch(self);
    if (bytes > prefetcher->left) bytes = prefetcher->left;
    if (bytes) prefetch_bytes(prefetcher->at, bytes);
    prefetcher->at += bytes, prefetcher->left -= bytes;
    return prefetcher->left || prefetcher->next < prefetcher->end;
}

#endif

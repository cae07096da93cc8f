/* The host's side of the resident worker: launching it while there is work, and parking it for the
 * chores that would otherwise wait behind it. */
#ifndef UOPD_RESIDENT_H
#define UOPD_RESIDENT_H

#include <uv.h>

#include "daemon/base/list.h"
#include "device/drivers/device.h"

/* Something slow. Its owner keeps it alive until `done` is called, on the loop. */
struct chore {
    void (*work)(struct chore *chore); /* on a helper thread */
    void (*done)(struct chore *chore);
    bool parked; /* it needs the worker out of the way */

    /* In place of `work`: a native launch. */
    const struct module *module;
    struct native_shape shape;
    struct native_launch *launch;
    uint64_t took_ns;

    struct resident *resident;
    struct node node;
    uv_work_t request;
};

/* A launch fixes how much local memory each workgroup has, and what is left serves as its cache. So
 * the worker takes only what items have lately needed. All three sizes are in bytes. */
struct local_memory {
    uint32_t launched, next; /* of the latest launch, and of the one to come */
    uint32_t needed;         /* by any item, since the time below */
    uint64_t reviewed_at;
};

struct resident {
    struct device *device;
    uv_loop_t *loop;
    void (*on_chore_done)(struct resident *resident);
    struct mailbox *mailbox;
    struct launch launch; /* the latest */
    struct module generation;
    struct local_memory local;
    struct list chores;   /* waiting for the worker to park */
    struct chore *chore;  /* the one that has the device */
    unsigned chores_open; /* of any kind, not yet done */
    bool launched;        /* the worker, or the chore's kernel */
    bool served;          /* the worker has run since the last chore */
    uint32_t cut_short;   /* the latest launch that was, for want of a workgroup */
    uint64_t launched_at, polled_at;
    uint64_t launches;
};

/* On failure too, the caller closes it. */
bool resident_open(struct resident *resident, struct device *device, uv_loop_t *loop,
                   struct error *error);
/* Only once it is at rest. */
void resident_close(struct resident *resident);

void resident_add_chore(struct resident *resident, struct chore *chore);

/* Asks the worker to leave. */
void resident_park(struct resident *resident);

/* Returns whether an item that needs so much local memory may be queued. If not, the worker makes
 * way for a launch that has more. The caller keeps asking for as long as it has such items. */
bool resident_claim_local(struct resident *resident, uint32_t bytes);

/* Moves things on. `wanted` says that channels hold work. It fails if the device has faulted. */
bool resident_poll(struct resident *resident, bool wanted, uint64_t now, struct error *error);

static inline bool resident_at_rest(const struct resident *resident) {
    return !resident->launched && !resident->chores_open;
}

#endif

#include "daemon/worker/resident.h"

#include <string.h>

#include "protocol/base/clock.h"

#define LIFETIME SECOND
#define FAULT_POLL (2 * MILLISECOND)     /* a worker that faults does not say that it is ending */
#define SHORTEST_STAY (60 * MICROSECOND) /* between chores, while channels hold work */
#define CROWDED_STAY (40 * MILLISECOND)
#define LOCAL_REVIEW (50 * MILLISECOND)

bool resident_open(struct resident *resident, struct device *device, uv_loop_t *loop,
                   struct error *error) {
    const struct driver *driver = device->driver;
    struct launch *launch = &resident->launch;
    *resident = (struct resident){.device = device, .loop = loop};
    *launch = (struct launch){
        .workgroups = device->workgroups,
        .places = device->info.workgroups,
        .roll_call_ns = device->roll_call_ns,
        .idle_ns = device->idle_ns,
        .lifetime_ns = LIFETIME,
    };
    if (!driver->allocate(device, sizeof(struct mailbox), (void **)&resident->mailbox,
                          &launch->mailbox, error))
        return false;
    memset(resident->mailbox, 0, offsetof(struct mailbox, rings));
    return driver->allocate(device, sizeof(struct board), NULL, &launch->board, error) &&
           (!driver->clear || driver->clear(device, launch->board, sizeof(struct board), error));
}

void resident_close(struct resident *resident) {
    struct device *device = resident->device;
    if (resident->generation.handle) device->driver->unload(device, &resident->generation);
    if (resident->launch.board)
        device->driver->release(device, sizeof(struct board), NULL, resident->launch.board);
    if (resident->mailbox)
        device->driver->release(device, sizeof(struct mailbox), resident->mailbox,
                                resident->launch.mailbox);
}

static void finish_chore(struct chore *chore) {
    struct resident *resident = chore->resident;
    if (resident->chore == chore) resident->chore = NULL;
    resident->chores_open--;
    chore->done(chore);
    resident->on_chore_done(resident);
}

static void on_work(uv_work_t *request) {
    struct chore *chore = CONTAINER_OF(request, struct chore, request);
    chore->work(chore);
}

static void on_worked(uv_work_t *request, int status) {
    (void)status; /* no chore is ever cancelled */
    finish_chore(CONTAINER_OF(request, struct chore, request));
}

void resident_add_chore(struct resident *resident, struct chore *chore) {
    chore->resident = resident;
    resident->chores_open++;
    if (chore->parked)
        list_append(&resident->chores, &chore->node);
    else
        uv_queue_work(resident->loop, &chore->request, on_work, on_worked);
}

void resident_park(struct resident *resident) {
    __atomic_store_n(&resident->mailbox->doorbells[PARK_DOORBELL], resident->launch.number,
                     __ATOMIC_RELEASE);
}

bool resident_claim_local(struct resident *resident, uint32_t bytes) {
    struct local_memory *local = &resident->local;
    if (bytes <= resident->device->target.local_bytes) return true; /* every launch has that */
    local->needed = MAX(local->needed, bytes);
    local->next = MAX(local->next, bytes);
    if (!resident->launched || resident->chore || bytes <= local->launched) return true;
    resident_park(resident);
    return false;
}

static void return_spare_local(struct resident *resident, uint64_t now) {
    struct local_memory *local = &resident->local;
    if (now < local->reviewed_at + LOCAL_REVIEW) return;
    local->next = local->needed;
    local->needed = 0;
    local->reviewed_at = now;
    if (local->next < local->launched) resident_park(resident);
}

static bool launch(struct resident *resident, const struct module *module,
                   struct native_shape shape, void *argument, struct error *error) {
    resident->launches++;
    resident->launched = true;
    resident->launched_at = resident->polled_at = clock_ns();
    return resident->device->driver->launch(resident->device, module, shape, argument, error);
}

static bool start_chore(struct resident *resident, struct error *error) {
    struct chore *chore = resident->chore =
        CONTAINER_OF(resident->chores.first, struct chore, node);
    list_remove(&chore->node);
    resident->served = false;
    if (chore->module) return launch(resident, chore->module, chore->shape, chore->launch, error);
    uv_queue_work(resident->loop, &chore->request, on_work, on_worked);
    return true;
}

/* Asking the driver takes microseconds, so the worker's own word comes first. */
static bool watch_launch(struct resident *resident, uint64_t now, struct error *error) {
    bool ending =
        __atomic_load_n(&resident->mailbox->ending, __ATOMIC_ACQUIRE) == resident->launch.number;
    if (!ending && !resident->chore && now < resident->polled_at + FAULT_POLL) return true;
    resident->polled_at = now;
    enum activity activity = resident->device->driver->poll(resident->device, error);
    resident->launched = activity == LAUNCH_RUNNING;
    if (activity == LAUNCH_ENDED && resident->chore) {
        resident->chore->took_ns = clock_ns() - resident->launched_at;
        finish_chore(resident->chore);
    }
    return activity != LAUNCH_FAILED;
}

/* A workgroup that missed the roll call would idle for the launch's whole life. But if one misses
 * the very next too, then others want the cores, and that launch has a while. */
static void restart_if_short_handed(struct resident *resident, uint64_t now) {
    uint32_t number = resident->launch.number;
    bool patient = number == resident->cut_short + 1 && now < resident->launched_at + CROWDED_STAY;
    if (resident->device->missed_launch != number || patient) return;
    resident->cut_short = number;
    resident_park(resident);
}

bool resident_poll(struct resident *resident, bool wanted, uint64_t now, struct error *error) {
    if (resident->launched && !watch_launch(resident, now, error)) return false;
    if (resident->chore) return true;
    if (resident->launched) {
        if (resident->chores.first && (!wanted || now > resident->launched_at + SHORTEST_STAY))
            resident_park(resident);
        if (wanted) restart_if_short_handed(resident, now);
        if (wanted) return_spare_local(resident, now);
        return true;
    }
    if (resident->chores.first && (resident->served || !wanted))
        return start_chore(resident, error);
    if (!wanted) return true;
    resident->served = true;
    resident->launch.number += resident->launch.number == UINT32_MAX ? 3 : 1; /* 0 is no launch */
    resident->local.launched = resident->local.next;
    return launch(resident, &resident->generation,
                  worker_shape(resident->device, resident->local.launched), &resident->launch,
                  error);
}

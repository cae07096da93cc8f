#include "daemon/service.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LATELY (100 * MILLISECOND)

static bool parse_without(const char *list, struct without *without, struct error *error) {
#define TECHNIQUE_ROW(name) {#name, &without->name},
#define TECHNIQUE_NAME(name) " " #name
    const struct {
        const char *name;
        bool *off;
    } techniques[] = {TECHNIQUES(TECHNIQUE_ROW)};
    for (size_t length; list && *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        size_t i = 0;
        while (i < COUNT_OF(techniques) && (strlen(techniques[i].name) != length ||
                                            strncmp(techniques[i].name, list, length) != 0))
            i++;
        if (i == COUNT_OF(techniques))
            return fail(error, UOPD_INVALID,
                        "unknown technique \"%.*s\": there are" TECHNIQUES(TECHNIQUE_NAME),
                        (int)length, list);
        *techniques[i].off = true;
    }
    return true;
}

static bool open_queues(struct service *service, struct error *error) {
    struct device *device = &service->device;
    if (!device->driver->allocate(device, CHANNELS * sizeof(struct channel_memory),
                                  (void **)&service->channel_memory, &service->channel_address,
                                  error))
        return false;
    for (unsigned i = 0; i < CHANNELS; i++)
        service->queues[i].channel = (struct channel){
            .mailbox = service->resident.mailbox,
            .mailbox_address = service->resident.launch.mailbox,
            .board_address = service->resident.launch.board,
            .memory = &service->channel_memory[i],
            .memory_address = service->channel_address + i * sizeof(struct channel_memory),
            .index = i,
        };
    return true;
}

static void on_chore_done(struct resident *resident) {
    service_wake(CONTAINER_OF(resident, struct service, resident));
}

bool service_open(struct service *service, struct error *error) {
    const struct settings *settings = service->settings;
    cpu_set_t allowed;
    unsigned cores =
        sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : (unsigned)CPU_COUNT(&allowed);
    unsigned compilers = MIN(cores, MAX_COMPILERS);
    char helpers[16]; /* a thread for each compiler, and a few for the linker and the driver */
    snprintf(helpers, sizeof helpers, "%u", compilers + 4);
    setenv("UV_THREADPOOL_SIZE", helpers, true);

    service->now = service->started_at = service->active_at = clock_ns();
    service->pool.resident = &service->resident;
    if (!parse_without(settings->without, &service->without, error) ||
        !device_open(&service->device, settings->device,
                     (uint32_t)MIN(settings->workgroups, MAX_PLACES), error) ||
        !resident_open(&service->resident, &service->device, &service->loop, error))
        return false;
    service->resident.on_chore_done = on_chore_done;
    /* Spinning pays only on a core that no one else wants. */
    service->spin_ns = target_is_cpu(&service->device.target) || cores < 4 ? 0 : 3 * MILLISECOND;
    return open_queues(service, error) &&
           library_open(&service->library, &service->resident, compilers, error);
}

void service_close(struct service *service) {
    struct device *device = &service->device;
    library_close(&service->library);
    if (!device->state) return;
    trace_close(&service->trace, device);
    if (service->channel_memory)
        device->driver->release(device, CHANNELS * sizeof(struct channel_memory),
                                service->channel_memory, service->channel_address);
    resident_close(&service->resident);
    device_close(device);
}

bool service_add(struct service *service, struct session *session, uid_t user) {
    struct account *account = NULL;
    LIST_EACH (node, &service->accounts)
        if (CONTAINER_OF(node, struct account, node)->user == user)
            account = CONTAINER_OF(node, struct account, node);
    if (!account) {
        if (!(account = malloc(sizeof *account))) return false;
        *account = (struct account){.user = user, .limits = service->settings->limits};
        for (size_t i = 0; i < service->settings->user_count; i++)
            if (service->settings->users[i].user == user)
                account->limits = service->settings->users[i].limits;
        list_append(&service->accounts, &account->node);
    }
    account->sessions++;
    session->service = service;
    session->owner = (struct owner){.account = account,
                                    .pool = &service->pool,
                                    .library = &service->library,
                                    .device = &service->device,
                                    .without = &service->without};
    list_append(&service->sessions, &session->node);
    return true;
}

void service_remove(struct service *service, struct session *session) {
    struct account *account = session->owner.account;
    list_remove(&session->node);
    service->active_at = service->now;
    if (--account->sessions) return;
    list_remove(&account->node);
    free(account);
}

bool service_is_shared(const struct session *session) {
    LIST_EACH (node, &session->service->sessions) {
        const struct session *other = CONTAINER_OF(node, struct session, node);
        if (other != session && other->device_ns &&
            other->active_at + LATELY > session->service->now)
            return true;
    }
    return false;
}

bool service_tick(struct service *service, bool *happened, struct error *error) {
    service->now = clock_ns();
    service->starved = *happened = false;
    LIST_EACH (node, &service->sessions)
        *happened |= session_tick(CONTAINER_OF(node, struct session, node));
    if (*happened) service->active_at = service->now;
    bool wanted = service->starved;
    for (unsigned i = 0, seen = 0; seen < service->queues_lent; i++) {
        seen += service->queues[i].session != NULL;
        wanted |= !queue_is_empty(&service->queues[i]);
    }
    library_poll(&service->library, service->now);
    return resident_poll(&service->resident, wanted, service->now, error) &&
           watchdog_check(service, error);
}

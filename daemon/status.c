/* The answer to a STATUS request. */
#include <jansson.h>
#include <unistd.h>

#include "daemon/service.h"

static json_t *describe_session(const struct session *session) {
    uint64_t ns =
        session->device_ns + (session->queue ? session->service->now - session->queue->lent_at : 0);
    return json_pack(
        "{si sI sI sI sf}", "pid", session->pid, "user", (json_int_t)session->owner.account->user,
        "bytes_in_use", (json_int_t)session->owner.usage.memory, "programs",
        (json_int_t)session->owner.usage.programs, "device_seconds", (double)ns / SECOND);
}

static json_t *describe_service(const struct session *asker) {
    const struct service *service = asker->service;
    const struct uopd_device *device = &service->device.info;
    json_t *sessions = json_array();
    json_int_t bytes = 0;
    LIST_EACH (node, &service->sessions) {
        const struct session *session = CONTAINER_OF(node, struct session, node);
        bytes += (json_int_t)session->owner.usage.memory;
        if (session != asker && json_array_append_new(sessions, describe_session(session)) != 0) {
            json_decref(sessions);
            return NULL;
        }
    }
    return json_pack(
        "{ss ss ss si si sf sb sI sI sI sI sI sI s{sI sI sI} so so}", "device", device->name,
        "driver", device->driver, "architecture", device->architecture, "workgroups",
        device->workgroups, "pid", getpid(), "uptime_seconds",
        (double)(service->now - service->started_at) / SECOND, "parked",
        !service->resident.launched, "clients", (json_int_t)service->sessions.count - 1,
        "bytes_in_use", bytes, "bytes_reserved", (json_int_t)service->pool.reserved, "launches",
        (json_int_t)service->resident.launches, "compiles", (json_int_t)service->library.compiles,
        "compiling", (json_int_t)library_backlog(&service->library), "items", "interpreted",
        (json_int_t)service->items.interpreted, "compiled", (json_int_t)service->items.compiled,
        "native", (json_int_t)service->items.native, "sessions", sessions, "figures",
        figures_describe(&service->device.figures, &service->device.target));
}

static int append_text(const char *text, size_t size, void *bytes) {
    bytes_append(bytes, text, size);
    return 0;
}

/* Not json_dumps, which leaves out a key and goes on if memory runs out while it writes one. */
bool status_send(struct session *session, const struct frame *request) {
    json_t *status = describe_service(session);
    struct bytes text = {0};
    bool ok = status &&
              json_dump_callback(status, append_text, &text, JSON_REAL_PRECISION(9)) == 0 &&
              !text.failed;
    if (ok) session_answer(session, request, text.data, text.size);
    bytes_free(&text);
    json_decref(status);
    return ok;
}

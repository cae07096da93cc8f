#include "daemon/serve/status.h"

#include <jansson.h>
#include <unistd.h>

#include "daemon/serve/models.h"

/* Both are consumed. NULL stands for a lack of memory. */
static json_t *append(json_t *array, json_t *element) {
    if (json_array_append_new(array, element) == 0) return array;
    json_decref(array);
    return NULL;
}

static json_t *describe_session(const struct session *session) {
    const struct stream *stream = &session->stream;
    uint64_t ns =
        stream->device_ns + (stream->queue ? stream->engine->now - stream->queue->lent_at : 0);
    return json_pack(
        "{si sI sI sI sf}", "pid", session->pid, "user", (json_int_t)session->account->user,
        "bytes_in_use", (json_int_t)session->owner.usage.memory, "programs",
        (json_int_t)session->owner.usage.programs, "device_seconds", (double)ns / SECOND);
}

static json_t *describe_sessions(const struct session *asker) {
    json_t *sessions = json_array();
    LIST_EACH (node, &asker->service->sessions)
        if (node != &asker->node)
            sessions = append(sessions, describe_session(CONTAINER_OF(node, struct session, node)));
    return sessions;
}

static json_t *describe_model(const struct model *model) {
    const struct numbers *slots = &model->pool.slots, *pages = &model->pool.pages;
    uint64_t device_runs = model->runs - model->shared_calls + model->shared_runs;
    return json_pack("{ss sI sb sb si sI sI sI sI sf si si si si}", "name", model->name, "user",
                     (json_int_t)model->user, "shared", model->shared, "old", model->retired,
                     "entries", model->callable_count, "bytes", (json_int_t)model->bytes, "clients",
                     (json_int_t)model->clients.count, "runs", (json_int_t)model->runs,
                     "device_runs", (json_int_t)device_runs, "rows_a_run",
                     (double)model->runs / (double)MAX(device_runs, 1), "slots",
                     numbers_capacity(slots), "slots_in_use", numbers_in_use(slots), "pages",
                     numbers_capacity(pages), "pages_in_use", numbers_in_use(pages));
}

/* Appends those of `list` whose names are in use, or those whose names are not. */
static json_t *append_models(json_t *models, const struct session *asker, const struct list *list,
                             bool in_use) {
    LIST_EACH (node, list) {
        struct model *model = CONTAINER_OF(node, struct model, node);
        if (models_may_attach(asker, model) &&
            !!models_find_latest(asker->service, model) == in_use)
            models = append(models, describe_model(model));
    }
    return models;
}

/* Old versions come first, so that a table by name ends up with the present ones. */
static json_t *describe_models(const struct session *asker, bool in_use) {
    json_t *models = append_models(json_array(), asker, &asker->service->retired, in_use);
    return append_models(models, asker, &asker->service->models, in_use);
}

static json_t *describe_trouble(const struct error *trouble) {
    if (!trouble->status) return json_null();
    json_t *text = json_string(trouble->text);
    return text ? text : json_string("see the daemon's log");
}

static json_t *describe_service(const struct session *asker) {
    const struct service *service = asker->service;
    const struct engine *engine = &service->engine;
    const struct uopd_device *device = &engine->device.info;
    json_int_t bytes = 0;
    LIST_EACH (node, &service->accounts)
        bytes += (json_int_t)CONTAINER_OF(node, struct account, node)->owner.usage.memory;
    return json_pack(
        "{ss ss ss si si sI sf sb sI sI sI sI sI sI so s{sI sI sI} sI so so so so}", "device",
        device->name, "driver", device->driver, "architecture", device->architecture, "workgroups",
        device->workgroups, "pid", getpid(), "user", (json_int_t)geteuid(), "uptime_seconds",
        (double)(engine->now - service->started_at) / SECOND, "parked", !engine->resident.launched,
        "clients", (json_int_t)service->sessions.count - 1, "bytes_in_use", bytes, "bytes_reserved",
        (json_int_t)engine->pool.reserved, "launches", (json_int_t)engine->resident.launches,
        "compiles", (json_int_t)engine->library.compiles, "compiling",
        (json_int_t)library_backlog(&engine->library), "compiler_trouble",
        describe_trouble(&engine->library.trouble), "items", "interpreted",
        (json_int_t)engine->items.interpreted, "compiled", (json_int_t)engine->items.compiled,
        "native", (json_int_t)engine->items.native, "calls_run_together",
        (json_int_t)engine->shared_calls, "sessions", describe_sessions(asker), "models",
        describe_models(asker, true), "unloaded_models", describe_models(asker, false), "figures",
        figures_describe(&engine->device.figures, &engine->device.target));
}

static int append_text(const char *text, size_t size, void *bytes) {
    bytes_append(bytes, text, size);
    return 0;
}

/* Not json_dumps, which leaves out a key and goes on if memory runs out while it writes one. */
enum progress serve_status(struct serving *request) {
    json_t *status = describe_service(request->session);
    struct bytes text = {0};
    bool ok = status &&
              json_dump_callback(status, append_text, &text, JSON_REAL_PRECISION(9)) == 0 &&
              !text.failed;
    if (ok) request_answer(request, text.data, text.size);
    bytes_free(&text);
    json_decref(status);
    return ok || fail_memory(request->error);
}

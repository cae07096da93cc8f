#include "daemon/serve/models.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { MODELS_A_USER = 1024, CLIENTS_NAMED = 4 };

/* ---- Names ---- */

static bool check_name(const char name[WIRE_NAME_SIZE], struct error *error) {
    return (memchr(name, 0, WIRE_NAME_SIZE) && is_model_name(name)) ||
           fail(error, UOPD_INVALID, MODEL_NAME_RULE);
}

/* Among whose names a request's is. Root's are the daemon's user's. */
static uint32_t user_meant(const struct session *session, uint32_t user) {
    if (user == WIRE_ANY_USER) user = session->account->user;
    return user ? user : geteuid();
}

static bool may_change(const struct session *session, uint32_t user) {
    return user == session->account->user || account_is_operator(session->account);
}

bool models_may_attach(const struct session *session, const struct model *model) {
    return model->shared || may_change(session, model->user);
}

static struct model *model_at(struct node *node) {
    return CONTAINER_OF(node, struct model, node);
}

static struct model *find(const struct service *service, uint32_t user, const char *name) {
    LIST_EACH (node, &service->models)
        if (model_at(node)->user == user && strcmp(model_at(node)->name, name) == 0)
            return model_at(node);
    return NULL;
}

struct model *models_find_latest(const struct service *service, struct model *model) {
    return model->retired ? find(service, model->user, model->name) : model;
}

/* A model of that name, but not `user`'s, that the session may know of; or NULL. */
static const struct model *find_namesake(const struct session *session, uint32_t user,
                                         const char *name) {
    LIST_EACH (node, &session->service->models) {
        const struct model *model = model_at(node);
        if (model->user != user && strcmp(model->name, name) == 0 &&
            models_may_attach(session, model))
            return model;
    }
    return NULL;
}

bool models_are_loading(struct service *service) {
    struct pollfd pipe = {.fd = service->settings->loading};
    service->has_loaded = service->has_loaded || !pipe.fd || poll(&pipe, 1, 0) > 0;
    return !service->has_loaded;
}

static enum progress wait_or_refuse(struct serving *request, const struct wire_name *wire) {
    struct session *session = request->session;
    if (session->cancel_seen) return *request->error = CANCELLED_BY_CLIENT, FAILED;
    if (models_are_loading(session->service)) return BLOCKED;
    const struct model *other = find_namesake(session, user_meant(session, wire->user), wire->name);
    if (other)
        return fail(request->error, UOPD_INVALID,
                    "no model is loaded as \"%s\" for this user; that of user %u is \"%u/%s\"",
                    wire->name, other->user, other->user, other->name);
    return fail(request->error, UOPD_INVALID,
                "no model is loaded as \"%s\"; `uopd models` lists those that are", wire->name);
}

enum progress models_find_to_attach(struct serving *request, const struct wire_name *name,
                                    struct model **model) {
    const struct session *session = request->session;
    if (!check_name(name->name, request->error)) return FAILED;
    *model = find(session->service, user_meant(session, name->user), name->name);
    if (!*model && name->user == WIRE_ANY_USER)
        *model = find(session->service, geteuid(), name->name);
    if (!*model) return wait_or_refuse(request, name);
    return models_may_attach(session, *model) ||
           fail(request->error, UOPD_INVALID,
                "model \"%s\" belongs to user %u, who has not shared it", name->name,
                (*model)->user);
}

static bool check_owner(const struct serving *request, uint32_t user, const char *name,
                        const char *verb) {
    return may_change(request->session, user) ||
           fail(request->error, UOPD_INVALID,
                "model \"%s\" belongs to user %u, who alone may %s it", name, user, verb);
}

/* ---- Unloading ---- */

static void unload(struct service *service, struct model *model) {
    model->retired = true;
    list_append(&service->retired, &model->node);
    object_release(model->gathering);
    object_release(model);
    accounts_sweep(&service->accounts);
}

static bool is_wanted(const struct service *service, const struct model *model) {
    if (!model->publisher || model->clients.count) return true;
    LIST_EACH (node, &service->sessions)
        if (CONTAINER_OF(node, struct session, node)->stream.id == model->publisher) return true;
    return false;
}

void models_sweep(struct service *service) {
    LIST_EACH (node, &service->models)
        if (!is_wanted(service, model_at(node))) unload(service, model_at(node));
}

void models_unload_all(struct service *service) {
    LIST_EACH (node, &service->models) unload(service, model_at(node));
}

enum progress serve_model_unload(struct serving *request) {
    struct wire_name wire;
    if (!request_take(request, &wire, sizeof wire) || !check_name(wire.name, request->error))
        return FAILED;
    uint32_t user = user_meant(request->session, wire.user);
    if (!check_owner(request, user, wire.name, "unload")) return FAILED;
    struct model *model = find(request->session->service, user, wire.name);
    if (!model) return wait_or_refuse(request, &wire);
    unload(request->session->service, model);
    return request_done(request);
}

/* ---- Who moves to a newer model ---- */

const char *models_find_obstacle(const struct session *session, struct attachment *attachment,
                                 const struct model *model) {
    if (!models_may_attach(session, model)) return "it is not shared";
    if (attachment->declined == model->serial || !attachment_fits(attachment, model)) {
        attachment->declined = model->serial;
        return "it lacks an entry with the same inputs and outputs";
    }
    uint64_t more = model->call_bytes - MIN(model->call_bytes, attachment->model->call_bytes);
    if (!owner_affords(&session->owner, (struct usage){.memory = more}, &(struct error){0}))
        return "its calls would pass that user's limit of memory";
    return NULL;
}

static const char *separator(const struct bytes *text) {
    return text->size ? "; " : "";
}

/* Returns how many of the old model's clients cannot move, and names the first `named` of them. */
static size_t tell_of_obstacles(const struct model *old, const struct model *model, size_t named,
                                struct bytes *text) {
    size_t stuck = 0;
    LIST_EACH (node, &old->clients) {
        struct attachment *attachment = CONTAINER_OF(node, struct attachment, node);
        const struct session *session =
            CONTAINER_OF(attachment->scope.object.owner, struct session, owner);
        const char *obstacle = models_find_obstacle(session, attachment, model);
        if (obstacle && stuck++ < named)
            bytes_print(text, "%s%s cannot move to the new \"%s\", since %s", separator(text),
                        session->stream.label, model->name, obstacle);
    }
    return stuck;
}

static void tell_who_stays(const struct session *publisher, const struct model *model,
                           struct bytes *text) {
    size_t stuck = 0, with_state = 0;
    LIST_EACH (node, &publisher->service->retired) {
        const struct model *old = model_at(node);
        if (old->user != model->user || strcmp(old->name, model->name) != 0) continue;
        size_t more =
            tell_of_obstacles(old, model, CLIENTS_NAMED - MIN(stuck, CLIENTS_NAMED), text);
        stuck += more;
        with_state += old->has_state ? old->clients.count - more : 0;
    }
    if (stuck > CLIENTS_NAMED) bytes_print(text, "; nor can %zu more", stuck - CLIENTS_NAMED);
    if (with_state)
        bytes_print(text, "%sclients that have state stay on the old \"%s\" until they reset: %zu",
                    separator(text), model->name, with_state);
    const struct model *other = find_namesake(publisher, model->user, model->name);
    if (other && other->clients.count && may_change(publisher, other->user))
        bytes_print(text,
                    "%suser %u has another model of this name, whose clients cannot move to "
                    "this one; to replace that, load \"%u/%s\"",
                    separator(text), other->user, other->user, other->name);
}

/* ---- Publishing ---- */

static bool take_description(struct serving *request, struct model_description *description) {
    struct wire_model *wire = &description->header;
    if (!request_take(request, wire, sizeof *wire) || !check_name(wire->name, request->error))
        return false;
    if (!wire->entry_count || wire->entry_count > WIRE_MAX_ENTRIES ||
        wire->buffer_count >= WIRE_MAX_ID)
        return fail(request->error, UOPD_LIMIT, "a model has 1 to %d entries, and under %d buffers",
                    WIRE_MAX_ENTRIES, WIRE_MAX_ID);
    if (wire->pool.slots > POOL_MAX_SLOTS || wire->pool.pages > POOL_MAX_PAGES ||
        wire->pool.positions > POOL_MAX_POSITIONS)
        return fail(request->error, UOPD_LIMIT,
                    "a pool has at most %d slots and %d pages, for arrays of %d positions",
                    POOL_MAX_SLOTS, POOL_MAX_PAGES, POOL_MAX_POSITIONS);
    struct cursor *body = &request->body;
    description->buffers = cursor_take(body, wire->buffer_count, sizeof *description->buffers);
    description->entries = cursor_take(body, wire->entry_count, sizeof *description->entries);
    description->ports = cursor_take(body, wire->port_count, sizeof *description->ports);
    description->arrays = cursor_take(body, wire->array_count, sizeof *description->arrays);
    description->text = *body;
    return (description->buffers && description->entries && description->ports &&
            description->arrays) ||
           fail(request->error, UOPD_INVALID,
                "the request ends inside its buffers, entries, ports and arrays");
}

static bool check_room(const struct serving *request) {
    size_t count = 0;
    LIST_EACH (node, &request->session->service->models)
        count += model_at(node)->object.owner == &request->session->account->owner;
    return count < MODELS_A_USER ||
           fail(request->error, UOPD_LIMIT, "the limit is %d models for each user", MODELS_A_USER);
}

/* Other streams will run the entries without waiting for this one. So first their plans are made,
 * and their code and weights are all on the device. All entries compile side by side. */
static enum progress prepare_entries(struct serving *request,
                                     const struct model_description *description) {
    struct session *session = request->session;
    struct publishing *publishing = &session->publishing;
    if (!session->blocked) *publishing = (struct publishing){.cancels = session->stream.cancels};
    if (session->stream.cancels != publishing->cancels)
        return *request->error = session->stream.failure, FAILED;
    bool is_ready = true;
    for (uint32_t i = 0; i < description->header.entry_count; i++) {
        struct binding *binding =
            ids_find(&session->ids, ID_BATCH, description->entries[i].batch, request->error);
        enum progress progress = binding ? tiers_prepare(&publishing->entries[i], &session->stream,
                                                         binding, DEMAND_NOW, request->error)
                                         : FAILED;
        if (progress == FAILED) return fail_at(request->error, "entry %u", i);
        is_ready &= progress == FINISHED;
    }
    return is_ready && stream_is_drained(&session->stream) ? FINISHED : BLOCKED;
}

/* Scratch is taken only by a call, and a model that no call has room for is of no use. */
static bool check_scratch(const struct session *session, const struct model *model,
                          struct error *error) {
    const struct engine *engine = session->stream.engine;
    uint64_t used = engine->pool.reserved - engine->pool.idle;
    bool fits =
        owner_affords(&session->owner, (struct usage){.memory = model->scratch_bytes}, error) &&
        (used + model->scratch_bytes <= engine->device.info.memory ||
         fail(error, UOPD_NO_MEMORY, "out of device memory: %lu of its %lu MiB are in use",
              used >> 20, engine->device.info.memory >> 20));
    return fits || fail_at(error, "a call's scratch of %lu KiB", model->scratch_bytes >> 10);
}

enum progress serve_model_publish(struct serving *request) {
    struct session *session = request->session;
    struct model_description description;
    const struct wire_model *header = &description.header;
    if (!take_description(request, &description)) return FAILED;
    uint32_t user = user_meant(session, header->user);
    struct model *old = find(session->service, user, header->name);
    if (!check_owner(request, user, header->name, "replace") || !(old || check_room(request)))
        return FAILED;
    enum progress progress = prepare_entries(request, &description);
    if (progress != FINISHED) return progress;
    struct model *model =
        model_create(&session->owner, &session->ids, &description, request->error);
    if (!model) return FAILED;
    if (!check_scratch(session, model, request->error) ||
        (model->has_families &&
         !(model->gathering = gathering_create(session->stream.engine, model, request->error))))
        return object_release(model), FAILED;
    model->user = user;
    model->shared = header->share == UOPD_SHARE_AS_BEFORE ? old && old->shared
                                                          : header->share == UOPD_SHARE_WITH_ALL;
    if (header->transient) model->publisher = session->stream.id;
    list_append(&session->service->models, &model->node);
    if (old) unload(session->service, old);
    struct bytes text = {0};
    tell_who_stays(session, model, &text);
    request_answer(request, text.data, text.size);
    bytes_free(&text);
    return FINISHED;
}

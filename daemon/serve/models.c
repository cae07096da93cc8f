#include "daemon/serve/models.h"

#include <string.h>

#include "daemon/exec/attached.h"

enum { MODELS_A_USER = 1024 };

static bool check_name(const char name[WIRE_NAME_SIZE], struct error *error) {
    return (memchr(name, 0, WIRE_NAME_SIZE) && is_model_name(name)) ||
           fail(error, UOPD_INVALID, MODEL_NAME_RULE);
}

static struct model *find(const struct service *service, const char *name) {
    LIST_EACH (node, &service->models)
        if (strcmp(CONTAINER_OF(node, struct model, node)->name, name) == 0)
            return CONTAINER_OF(node, struct model, node);
    return NULL;
}

static struct model *take_named(struct serving *request, struct wire_name *wire) {
    if (!request_take(request, wire, sizeof *wire) || !check_name(wire->name, request->error))
        return NULL;
    struct model *model = find(request->session->service, wire->name);
    if (!model)
        error_set(request->error, UOPD_INVALID,
                  "no model is loaded as \"%s\"; `uopd models` lists those that are", wire->name);
    return model;
}

bool models_may_change(const struct session *session, const struct model *model) {
    return model->object.owner == &session->account->owner || account_is_operator(session->account);
}

static bool check_owner(const struct serving *request, const struct model *model,
                        const char *consequence) {
    return models_may_change(request->session, model) ||
           fail(request->error, UOPD_INVALID, "model \"%s\" belongs to user %u, %s", model->name,
                account_above(model->object.owner)->user, consequence);
}

static void unload(struct service *service, struct model *model) {
    list_remove(&model->node);
    object_release(model->gathering);
    model->gathering = NULL;
    object_release(model);
    accounts_sweep(&service->accounts);
}

static bool is_wanted(const struct service *service, const struct model *model) {
    if (!model->publisher || model_clients(model)) return true;
    LIST_EACH (node, &service->sessions)
        if (CONTAINER_OF(node, struct session, node)->stream.id == model->publisher) return true;
    return false;
}

void models_sweep(struct service *service) {
    LIST_EACH (node, &service->models)
        if (!is_wanted(service, CONTAINER_OF(node, struct model, node)))
            unload(service, CONTAINER_OF(node, struct model, node));
}

void models_unload_all(struct service *service) {
    LIST_EACH (node, &service->models) unload(service, CONTAINER_OF(node, struct model, node));
}

enum progress serve_model_unload(struct serving *request) {
    struct wire_name wire;
    struct model *model = take_named(request, &wire);
    if (!model || !check_owner(request, model, "who alone may unload it")) return FAILED;
    unload(request->session->service, model);
    return request_done(request);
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
    struct cursor *body = &request->body;
    description->buffers = cursor_take(body, wire->buffer_count, sizeof *description->buffers);
    description->entries = cursor_take(body, wire->entry_count, sizeof *description->entries);
    description->ports = cursor_take(body, wire->port_count, sizeof *description->ports);
    description->text = *body;
    return (description->buffers && description->entries && description->ports) ||
           fail(request->error, UOPD_INVALID,
                "the request ends inside its buffers, entries and ports");
}

static bool check_room(const struct serving *request, const struct model *old) {
    if (old) return check_owner(request, old, "who alone may replace it");
    size_t count = 0;
    LIST_EACH (node, &request->session->service->models)
        count += CONTAINER_OF(node, struct model, node)->object.owner ==
                 &request->session->account->owner;
    return count < MODELS_A_USER ||
           fail(request->error, UOPD_LIMIT, "the limit is %d models for each user", MODELS_A_USER);
}

/* Other streams will run the entries without waiting for this one. So first their plans are made,
 * and their code and weights are all on the device. */
static enum progress prepare_entries(struct serving *request,
                                     const struct model_description *description) {
    struct session *session = request->session;
    struct publishing *publishing = &session->publishing;
    if (!session->blocked) *publishing = (struct publishing){.cancels = session->stream.cancels};
    if (session->stream.cancels != publishing->cancels)
        return *request->error = session->stream.failure, FAILED;
    for (; publishing->entry < description->header.entry_count; publishing->entry++) {
        struct binding *binding = ids_find(
            &session->ids, ID_BATCH, description->entries[publishing->entry].batch, request->error);
        enum progress progress = binding ? tiers_prepare(&publishing->preparation, &session->stream,
                                                         binding, DEMAND_NOW, request->error)
                                         : FAILED;
        if (progress == FAILED) return fail_at(request->error, "entry %u", publishing->entry);
        if (progress == BLOCKED) return BLOCKED;
        publishing->preparation = (struct preparation){0};
    }
    return stream_is_drained(&session->stream) ? FINISHED : BLOCKED;
}

enum progress serve_model_publish(struct serving *request) {
    struct session *session = request->session;
    struct model_description description;
    if (!take_description(request, &description)) return FAILED;
    struct model *old = find(session->service, description.header.name);
    if (!check_room(request, old)) return FAILED;
    enum progress progress = prepare_entries(request, &description);
    if (progress != FINISHED) return progress;
    struct model *model =
        model_create(&session->owner, &session->ids, &description, request->error);
    if (!model) return FAILED;
    if (model->has_families &&
        !(model->gathering = gathering_create(session->stream.engine, model, request->error)))
        return object_release(model), FAILED;
    if (description.header.transient) model->publisher = session->stream.id;
    list_append(&session->service->models, &model->node);
    if (old) unload(session->service, old);
    return request_done(request);
}

/* ---- Attachments ---- */

enum progress serve_model_attach(struct serving *request) {
    struct session *session = request->session;
    struct wire_name wire;
    struct model *model = take_named(request, &wire);
    if (!model || !(model->shared || check_owner(request, model, "who has not shared it")))
        return FAILED;
    void **vacancy = ids_vacancy(&session->ids, ID_ATTACHMENT, wire.id, request->error);
    if (!vacancy || !(*vacancy = attachment_create(&session->owner, model, request->error)))
        return FAILED;
    return request_answer(request, model->text, model->text_size);
}

/* The model that now has the name of the attachment's, if it can move on to that; else its own. */
static struct model *latest_model(const struct session *session, struct attachment *attachment) {
    struct model *own = attachment->model;
    struct model *named = own->node.list ? own : find(session->service, own->name);
    if (!named || named == own || named->serial == attachment->declined) return own;
    if ((named->shared || models_may_change(session, named)) && model_can_stand_for(named, own))
        return named;
    attachment->declined = named->serial;
    return own;
}

/* Puts a new attachment to `model` in the place of the one that has `id`. */
static enum progress renew(struct serving *request, uint64_t id, struct model *model) {
    struct session *session = request->session;
    struct attachment *old = ids_get(&session->ids, ID_ATTACHMENT, id);
    struct attachment *fresh = attachment_create(&session->owner, model, request->error);
    enum progress progress =
        fresh && (model->has_state || attachment_take_ports(fresh, old, request->error));
    if (progress == FINISHED && !stream_release(&session->stream, old)) progress = BLOCKED;
    if (progress == FINISHED)
        ids_replace(&session->ids, ID_ATTACHMENT, id, fresh);
    else
        object_release(fresh);
    return progress;
}

enum progress serve_model_reset(struct serving *request) {
    struct wire_object wire;
    struct attachment *attachment;
    if (!request_take(request, &wire, sizeof wire) ||
        !(attachment = ids_find(&request->session->ids, ID_ATTACHMENT, wire.id, request->error)))
        return FAILED;
    enum progress progress = renew(request, wire.id, latest_model(request->session, attachment));
    return progress == FINISHED ? request_done(request) : progress;
}

static struct attachment *attachment_of(const struct serving *request, uint32_t number) {
    return ids_find(&request->session->ids, ID_ATTACHMENT, number - WIRE_MAX_ID, request->error);
}

enum progress models_provide_views(struct serving *request, const struct uopd_view *views,
                                   uint32_t count) {
    enum progress progress = FINISHED;
    for (uint32_t i = 0; i < count && progress == FINISHED; i++) {
        if (views[i].buffer <= WIRE_MAX_ID) continue;
        struct attachment *attachment = attachment_of(request, views[i].buffer);
        progress = attachment ? attached_provide_buffer(&request->session->stream, attachment,
                                                        views[i].input, request->error)
                              : FAILED;
    }
    return progress;
}

enum progress models_provide_entry(struct serving *request, uint64_t entry,
                                   struct binding **binding) {
    struct attachment *attachment = attachment_of(request, (uint32_t)entry);
    if (!attachment) return FAILED;
    struct model *model = attachment->model;
    if (!model->has_state) model = latest_model(request->session, attachment);
    enum progress progress = model == attachment->model
                                 ? FINISHED
                                 : renew(request, (uint32_t)entry - WIRE_MAX_ID, model);
    if (progress != FINISHED) return progress;
    return attached_provide_binding(&request->session->stream,
                                    attachment_of(request, (uint32_t)entry),
                                    (uint32_t)(entry >> 32), binding, request->error);
}

void models_offer_ride(struct session *session, uint64_t entry, const struct binding *binding) {
    struct attachment *attachment =
        ids_get(&session->ids, ID_ATTACHMENT, (uint32_t)entry - WIRE_MAX_ID);
    if (attachment->model->gathering && attachment->model->entries[entry >> 32].family)
        rider_join(&session->rider, &session->stream, attachment, (uint32_t)(entry >> 32),
                   binding->variables);
}

#include "daemon/serve/attachments.h"

#include "daemon/exec/attached.h"
#include "daemon/serve/models.h"

static struct attachment *find(const struct serving *request, uint64_t id) {
    return ids_find(&request->session->ids, ID_ATTACHMENT, id, request->error);
}

enum progress serve_model_attach(struct serving *request) {
    struct session *session = request->session;
    struct wire_name wire;
    struct model *model;
    if (!request_take(request, &wire, sizeof wire)) return FAILED;
    enum progress progress = models_find_to_attach(request, &wire, &model);
    if (progress != FINISHED) return progress;
    void **vacancy = ids_vacancy(&session->ids, ID_ATTACHMENT, wire.id, request->error);
    struct attachment *attachment =
        vacancy ? attachment_create(&session->owner, model, NULL, request->error) : NULL;
    if (!attachment) return FAILED;
    *vacancy = attachment;
    attachment->seed = session->service->next_seed++;
    list_append(&model->clients, &attachment->node);
    return request_answer(request, model->text, model->text_size);
}

enum progress serve_model_describe(struct serving *request) {
    struct wire_object wire;
    const struct attachment *attachment;
    if (!request_take(request, &wire, sizeof wire) || !(attachment = find(request, wire.id)))
        return FAILED;
    return request_answer(request, attachment->model->text, attachment->model->text_size);
}

/* ---- Moving on ---- */

/* The model that now has the name of the attachment's, if it can move on to that; else its own. */
static struct model *latest_model(const struct session *session, struct attachment *attachment) {
    struct model *own = attachment->model, *latest = models_find_latest(session->service, own);
    bool moves = latest && latest != own && !models_find_obstacle(session, attachment, latest);
    return moves ? latest : own;
}

/* Puts a new attachment to `model` in the place of the one that has `id`. */
static enum progress renew(struct serving *request, uint64_t id, struct model *model) {
    struct session *session = request->session;
    struct attachment *old = find(request, id);
    struct attachment *fresh = attachment_create(&session->owner, model, old, request->error);
    if (!fresh) return FAILED;
    if (!stream_release(&session->stream, old)) return object_release(fresh), BLOCKED;
    list_append(&model->clients, &fresh->node);
    ids_replace(&session->ids, ID_ATTACHMENT, id, fresh);
    return FINISHED;
}

enum progress serve_model_reset(struct serving *request) {
    struct wire_reset wire;
    struct attachment *attachment;
    if (!request_take(request, &wire, sizeof wire) || !(attachment = find(request, wire.id)))
        return FAILED;
    struct model *model =
        wire.stays ? attachment->model : latest_model(request->session, attachment);
    enum progress progress = renew(request, wire.id, model);
    return progress == FINISHED ? request_done(request) : progress;
}

enum progress attachments_catch_up(struct serving *request, uint32_t number) {
    if (number <= WIRE_MAX_ID || !(request->frame->flags & FRAME_CALL)) return FINISHED;
    struct attachment *attachment = find(request, number - WIRE_MAX_ID);
    if (!attachment) return FAILED;
    if (attachment->model->has_state) return FINISHED;
    struct model *model = latest_model(request->session, attachment);
    return model == attachment->model ? FINISHED : renew(request, number - WIRE_MAX_ID, model);
}

/* ---- Calls ---- */

enum progress attachments_provide_views(struct serving *request, struct uopd_view *views,
                                        uint32_t count) {
    enum progress progress = FINISHED;
    for (uint32_t i = 0; i < count && progress == FINISHED; i++) {
        if (views[i].buffer <= WIRE_MAX_ID) continue;
        struct attachment *attachment = find(request, views[i].buffer - WIRE_MAX_ID);
        if (!attachment || !attachment_find_view(attachment, &views[i], request->error))
            return FAILED;
        progress = attached_provide_buffer(&request->session->stream, attachment, views[i].input,
                                           request->error);
    }
    return progress;
}

enum progress attachments_provide_entry(struct serving *request, uint64_t entry,
                                        struct binding **binding) {
    enum progress progress = attachments_catch_up(request, (uint32_t)entry);
    if (progress != FINISHED) return progress;
    struct attachment *attachment = find(request, (uint32_t)entry - WIRE_MAX_ID);
    uint32_t index = (uint32_t)(entry >> 32);
    if (!attachment || !attachment_find_entry(attachment, &index, request->error)) return FAILED;
    return attached_provide_binding(&request->session->stream, attachment, index, binding,
                                    request->error);
}

void attachments_offer_ride(struct session *session, uint64_t entry,
                            const struct binding *binding) {
    struct attachment *attachment =
        ids_get(&session->ids, ID_ATTACHMENT, (uint32_t)entry - WIRE_MAX_ID);
    uint32_t index = (uint32_t)(entry >> 32);
    struct error unexpected;
    if (attachment->model->gathering && attachment_find_entry(attachment, &index, &unexpected) &&
        attachment->model->entries[index].family)
        rider_join(&session->rider, &session->stream, attachment, index, binding->variables);
}

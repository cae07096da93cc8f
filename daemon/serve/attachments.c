#include "daemon/serve/attachments.h"

#include <sys/random.h>

#include "daemon/serve/models.h"

static struct attachment *find(const struct serving *request, uint64_t id) {
    return ids_find(&request->session->ids, ID_ATTACHMENT, id, request->error);
}

static struct attachment *attach(struct serving *request, uint64_t id, struct model *model) {
    struct session *session = request->session;
    void **vacancy = ids_vacancy(&session->ids, ID_ATTACHMENT, id, request->error);
    struct attachment *attachment =
        vacancy ? attachment_create(&session->owner, model, NULL, request->error) : NULL;
    if (!attachment) return NULL;
    *vacancy = attachment;
    attachment->seed = session->service->next_seed++;
    list_append(&model->clients, &attachment->node);
    return attachment;
}

enum progress serve_model_attach(struct serving *request) {
    struct wire_name wire;
    struct model *model;
    if (!request_take(request, &wire, sizeof wire)) return FAILED;
    enum progress progress = models_find_to_attach(request, &wire, &model);
    if (progress != FINISHED) return progress;
    if (!attach(request, wire.id, model)) return FAILED;
    return request_answer(request, model->text, model->text_size);
}

enum progress serve_model_describe(struct serving *request) {
    struct wire_object wire;
    const struct attachment *attachment;
    if (!request_take(request, &wire, sizeof wire) || !(attachment = find(request, wire.id)))
        return FAILED;
    return request_answer(request, attachment->model->text, attachment->model->text_size);
}

/* ---- Forks ---- */

enum progress serve_model_offer(struct serving *request) {
    struct wire_object wire;
    struct attachment *attachment;
    if (!request_take(request, &wire, sizeof wire) || !(attachment = find(request, wire.id)))
        return FAILED;
    if (!stream_is_drained(&request->session->stream)) return BLOCKED;
    if (getrandom(&attachment->secret, sizeof attachment->secret, GRND_INSECURE) < 0)
        return fail(request->error, UOPD_INVALID, "cannot draw a secret: %m");
    attachment->secret |= 1;
    return request_answer(request, &attachment->secret, sizeof attachment->secret);
}

static struct attachment *find_offer(const struct session *session, uint64_t secret) {
    LIST_EACH (node, &session->service->sessions) {
        const struct session *other = CONTAINER_OF(node, struct session, node);
        uint64_t end = other->account == session->account ? ids_end(&other->ids, ID_ATTACHMENT) : 0;
        for (uint64_t id = 0; secret && id < end; id++) {
            struct attachment *offered = ids_get(&other->ids, ID_ATTACHMENT, id);
            if (offered && offered->secret == secret) return offered;
        }
    }
    return NULL;
}

static struct attachment *start_fork(struct serving *request, const struct wire_fork *wire) {
    struct attachment *origin = find_offer(request->session, wire->secret);
    if (!origin)
        return error_set(
                   request->error, UOPD_INVALID,
                   "there is nothing to fork; both sessions must be one user's, on one daemon"),
               NULL;
    struct attachment *fork = attach(request, wire->id, origin->model);
    if (fork) fork->origin = object_hold(origin), origin->secret = 0;
    return fork;
}

/* However it ends, that is only once the device has done with the origin. */
enum progress serve_model_fork(struct serving *request) {
    struct session *session = request->session;
    struct wire_fork wire;
    if (!request_take(request, &wire, sizeof wire)) return FAILED;
    struct attachment *fork =
        session->blocked ? find(request, wire.id) : start_fork(request, &wire);
    if (!fork) return FAILED;
    enum progress progress = attached_copy_origin(&session->stream, fork, request->error);
    if (progress == BLOCKED || !stream_is_drained(&session->stream)) return BLOCKED;
    object_release(fork->origin);
    fork->origin = NULL;
    if (progress == FINISHED)
        return request_answer(request, fork->model->text, fork->model->text_size);
    ids_replace(&session->ids, ID_ATTACHMENT, wire.id, NULL);
    object_release(fork);
    return FAILED;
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

static struct attachment *find_view(struct serving *request, struct uopd_view *view) {
    struct attachment *attachment = find(request, view->buffer - WIRE_MAX_ID);
    return attachment && attachment_find_view(attachment, view, request->error) ? attachment : NULL;
}

enum progress attachments_provide_views(struct serving *request, struct uopd_view *views,
                                        uint32_t count) {
    enum progress progress = FINISHED;
    for (uint32_t i = 0; i < count && progress == FINISHED; i++) {
        if (views[i].buffer <= WIRE_MAX_ID) continue;
        struct attachment *attachment = find_view(request, &views[i]);
        if (!attachment) return FAILED;
        progress = attached_provide_buffer(&request->session->stream, attachment, views[i].input,
                                           request->error);
    }
    return progress;
}

bool attachments_find_paged(struct serving *request, struct uopd_view view,
                            struct paged_view *paged) {
    struct attachment *attachment = view.buffer > WIRE_MAX_ID ? find_view(request, &view) : NULL;
    if (!attachment || view.input >= attachment->model->part_count) return false;
    *paged = (struct paged_view){attachment, &attachment->model->parts[view.input], view.offset,
                                 (uint32_t)view.size};
    return paged->part->lines;
}

enum progress attachments_provide_entry(struct serving *request, uint64_t entry,
                                        struct callee *callee, struct binding **binding) {
    enum progress progress = attachments_catch_up(request, (uint32_t)entry);
    if (progress != FINISHED) return progress;
    *callee = (struct callee){find(request, (uint32_t)entry - WIRE_MAX_ID), entry >> 32};
    if (!callee->attachment ||
        !attachment_find_entry(callee->attachment, &callee->entry, request->error))
        return FAILED;
    return attached_provide_binding(&request->session->stream, *callee, binding, request->error);
}

/* The requests on resident models: who may name, replace, unload and attach to one. */
#ifndef UOPD_MODELS_H
#define UOPD_MODELS_H

#include "daemon/serve/session.h"
#include "daemon/store/model.h"

enum progress serve_model_publish(struct serving *request);
enum progress serve_model_unload(struct serving *request);
enum progress serve_model_attach(struct serving *request);
enum progress serve_model_reset(struct serving *request);

/* An attachment gets its buffers and bindings when a request first names them. These see to that:
 * for those of the views that lie in an attachment, and for an attached_entry. */
enum progress models_provide_views(struct serving *request, const struct uopd_view *views,
                                   uint32_t count);
enum progress models_provide_entry(struct serving *request, uint64_t entry,
                                   struct binding **binding);

/* For a REPLAY of that entry: has the session wait with others' calls, if it is one that may. */
void models_offer_ride(struct session *session, uint64_t entry, const struct binding *binding);

/* How many sessions' attachments it has. */
static inline uint64_t model_clients(const struct model *model) {
    return model->attachments - (model->gathering != NULL);
}

bool models_may_change(const struct session *session, const struct model *model);

/* Unloads the transient models that no one needs any more. */
void models_sweep(struct service *service);

/* Takes every model's name away. */
void models_unload_all(struct service *service);

#endif

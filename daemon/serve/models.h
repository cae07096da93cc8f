/* The names of resident models: who may give one, take it away, and attach to it.
 *
 * Each user has names of their own. Root and the daemon's user have theirs in common, and what they
 * share is every user's unless that user has a model of the same name. Any other model is reached
 * only by naming its user too. */
#ifndef UOPD_MODELS_H
#define UOPD_MODELS_H

#include "daemon/serve/session.h"
#include "daemon/store/model.h"

enum progress serve_model_publish(struct serving *request);
enum progress serve_model_unload(struct serving *request);

/* Finds the model that the session means by the name, if it may attach to that. It is BLOCKED while
 * such a model may yet be among those that load at the start. */
enum progress models_find_to_attach(struct serving *request, const struct wire_name *name,
                                    struct model **model);

bool models_may_attach(const struct session *session, const struct model *model);

/* The model that now has the name of this one, or NULL. */
struct model *models_find_latest(const struct service *service, struct model *model);

/* Whether models of the start are still to come. */
bool models_are_loading(struct service *service);

/* Unloads the transient models that no one needs any more. */
void models_sweep(struct service *service);

/* Takes every model's name away. */
void models_unload_all(struct service *service);

/* Why a client cannot move to a newer model, or NULL if it can. */
const char *models_find_obstacle(const struct session *session, struct attachment *attachment,
                                 const struct model *model);

#endif

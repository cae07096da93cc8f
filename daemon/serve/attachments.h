/* The requests on a session's attachments, and their moving on to a newer model. */
#ifndef UOPD_ATTACHMENTS_H
#define UOPD_ATTACHMENTS_H

#include "daemon/exec/pages.h"
#include "daemon/serve/session.h"

enum progress serve_model_attach(struct serving *request);
enum progress serve_model_reset(struct serving *request);
enum progress serve_model_describe(struct serving *request);
enum progress serve_model_offer(struct serving *request);
enum progress serve_model_fork(struct serving *request);

/* If the request is a call's first, and `number` stands for an attachment that has no state, moves
 * that to the newest model that it can. So all of a call is on one model. */
enum progress attachments_catch_up(struct serving *request, uint32_t number);

/* An attachment gets its buffers and bindings when a request first names them. These see to that:
 * for each attached_view, which it changes for buffer_of_view, and for an attached_entry. */
enum progress attachments_provide_views(struct serving *request, struct uopd_view *views,
                                        uint32_t count);
enum progress attachments_provide_entry(struct serving *request, uint64_t entry,
                                        struct callee *callee, struct binding **binding);

/* Whether a view of at most WIRE_MAX_DATA is an attached_view that lies in pages, and if so where.
 */
bool attachments_find_paged(struct serving *request, struct uopd_view view,
                            struct paged_view *paged);

#endif

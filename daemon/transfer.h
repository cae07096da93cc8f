/* Moving data between the host and buffers, through a queue's staging memory. Each returns false
 * if there is no room yet, and has then done nothing. */
#ifndef UOPD_TRANSFER_H
#define UOPD_TRANSFER_H

#include "daemon/queue.h"

/* `request` is the one that the transfer concludes, or NULL. */
bool transfer_in(struct session *session, uint64_t address, const void *data, uint32_t size,
                 const struct frame *request);

/* Answers the request with the data. */
bool transfer_out(struct session *session, uint64_t address, uint32_t size,
                  const struct frame *request);

#endif

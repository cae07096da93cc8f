/* A copy of all that a run may write, from which the run can be undone. */
#ifndef UOPD_BACKUP_H
#define UOPD_BACKUP_H

#include "daemon/exec/stream.h"
#include "daemon/store/binding.h"

/* Starts as {0}. Its user releases the buffer. */
struct backup {
    struct buffer *buffer;
    uint32_t slot;   /* the next to be copied, */
    uint64_t offset; /* and its place in the buffer */
};

/* Each queues its copies on the stream. The first fails if there is no memory for them. */
enum progress backup_save(struct backup *backup, struct stream *stream,
                          const struct binding *binding, struct error *error);
enum progress backup_restore(struct backup *backup, struct stream *stream,
                             const struct binding *binding);

#endif

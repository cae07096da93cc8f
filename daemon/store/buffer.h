/* Buffers. An ordinary one is a block of the pool. Once it is sealed nothing may write to it again,
 * and so anyone may share it. A scratch buffer has no block: each run that names it is lent one. */
#ifndef UOPD_BUFFER_H
#define UOPD_BUFFER_H

#include "daemon/store/ids.h"

struct buffer {
    struct object object;
    struct block block;
    uint64_t size;
    bool sealed, scratch;
    struct buffer *whole; /* of a window: the buffer whose block it lies in */

    uint64_t visit; /* the last of the store's visits that met it, */
    uint32_t index; /* and what that noted */
};

/* Its block may not be clean. `tenant` is as for pool_take. */
enum progress buffer_create(struct owner *owner, uint64_t size, uint64_t tenant,
                            struct buffer **buffer, struct error *error);
struct buffer *buffer_create_scratch(struct owner *owner, uint64_t size, struct error *error);

/* A window shows some bytes of another buffer, and may be written although that is sealed. */
struct buffer *buffer_create_window(struct owner *owner, struct buffer *whole, uint64_t offset,
                                    uint64_t size, struct error *error);

void buffer_seal(struct buffer *buffer);

/* What is to be done with a view. A batch's calls alone reach scratch, and no attachment. */
enum use { USE_CALL, USE_READ, USE_WRITE };

/* The buffer that holds a view and allows its use, or NULL. */
struct buffer *buffer_of_view(const struct ids *ids, const struct uopd_view *view, enum use use,
                              struct error *error);

#endif

/* Tables of objects by the numbers that a client gave them. Each holds one reference. */
#ifndef UOPD_IDS_H
#define UOPD_IDS_H

#include "daemon/store/object.h"
#include "protocol/wire/wire.h"

enum id_kind { ID_BUFFER, ID_PROGRAM, ID_BATCH, ID_ATTACHMENT, ID_KINDS };

/* Starts as {0}. */
struct ids {
    struct bytes tables[ID_KINDS]; /* void *, by id */
};

/* Where a new object goes, or NULL. It is good until the next call. */
void **ids_vacancy(struct ids *ids, enum id_kind kind, uint64_t id, struct error *error);

/* An object with ids of its own, as an attachment is. */
struct scope {
    struct object object;
    struct ids ids;
};

/* No id of the kind is this high. */
static inline uint64_t ids_end(const struct ids *ids, enum id_kind kind) {
    return ids->tables[kind].size / sizeof(void *);
}

/* Both return NULL if there is no such object. */
static inline void *ids_get(const struct ids *ids, enum id_kind kind, uint64_t id) {
    return id < ids_end(ids, kind) ? ((void **)ids->tables[kind].data)[id] : NULL;
}
void *ids_find(const struct ids *ids, enum id_kind kind, uint64_t id, struct error *error);

/* For an id in use, whose reference the caller has disposed of. `object` may be NULL. */
static inline void ids_replace(struct ids *ids, enum id_kind kind, uint64_t id, void *object) {
    ((void **)ids->tables[kind].data)[id] = object;
}

void ids_clear(struct ids *ids);

#endif

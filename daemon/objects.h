/* What a session owns: buffers, programs and batches. Each is counted against its user's limits
 * until the last reference to it goes, which may be a batch's or the queue's. */
#ifndef UOPD_OBJECTS_H
#define UOPD_OBJECTS_H

#include "daemon/library.h"
#include "daemon/pool.h"
#include "daemon/server.h"
#include "daemon/techniques.h"

struct usage {
    uint64_t memory, host_memory, programs;
};

/* One user's sessions together. */
struct account {
    struct node node;
    uid_t user;
    struct limits limits;
    uint64_t sessions;
    struct usage usage;
};

enum object_kind { OBJECT_BUFFER, OBJECT_PROGRAM, OBJECT_BATCH, OBJECT_KINDS };

/* A session, as its objects see it. */
struct owner {
    struct account *account;
    struct usage usage;
    struct bytes tables[OBJECT_KINDS]; /* struct object *, by id */
    struct growth growth;
    struct pool *pool;
    struct library *library;
    const struct device *device;
    const struct without *without;
};

struct object {
    unsigned references;
    struct owner *owner;
    struct usage usage;
    void (*destroy)(struct object *object);
};

/* Whether the owner's user may take this much more. */
bool owner_affords(const struct owner *owner, struct usage usage, struct error *error);

/* Starts an object with one reference, and counts its usage. */
void object_init(struct object *object, struct owner *owner, struct usage usage,
                 void (*destroy)(struct object *object));
void object_release(struct object *object);

/* The table's slot for a new object, or NULL. It is good until the next call. */
struct object **owner_vacancy(struct owner *owner, enum object_kind kind, uint64_t id,
                              struct error *error);
/* The slot of an object that exists, or NULL. */
struct object **owner_slot(const struct owner *owner, enum object_kind kind, uint64_t id,
                           struct error *error);
void owner_clear(struct owner *owner);

struct buffer {
    struct object object;
    struct block block;
    uint64_t size;
    uint64_t mark; /* for finding one that is among a batch's inputs twice */
};

/* The new buffer may hold another's bytes, unless its block says that it is zeroed. */
enum progress buffer_create(struct owner *owner, uint64_t size, struct buffer **buffer,
                            struct error *error);

/* Finds the buffer that holds a view, or NULL. */
struct buffer *buffer_of_view(const struct owner *owner, const struct uopd_view *view,
                              struct error *error);

#endif

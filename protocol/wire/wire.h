/* The messages between libuopd and the daemon. docs/protocol.md tells the whole conversation.
 *
 * Each direction is a stream of frames: a header, `size` bytes of body, and padding to a multiple
 * of 8. Numbers are little-endian. Bodies start with the structs below, as they lie in memory. */
#ifndef UOPD_WIRE_H
#define UOPD_WIRE_H

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs cross the wire as they are");

enum {
    WIRE_MAGIC = 0x44504f55, /* "UOPD" */
    WIRE_VERSION = 2,
    WIRE_MAX_BODY = 32 << 20,
    WIRE_MAX_DATA = 256 << 10, /* in one write or read, and in one round of a loop */
    WIRE_MAX_ID = 1 << 20,     /* the client picks ids below this, densely, for each kind */
    WIRE_MAX_CALLS = 1 << 18,
    WIRE_NAME_SIZE = 64, /* a model's name, and the NUL after it */
    WIRE_MAX_ENTRIES = 1024,
    WIRE_MAX_ROWS = 4096, /* of an entry that has a family */
};

/* Of a model whose state lies in a pool. */
enum {
    PAGE_POSITIONS = 64,
    POOL_MAX_ROWS = 256,    /* of an entry that has a roster, */
    POOL_MAX_INTEGERS = 64, /* and its variables */
    POOL_MAX_SLOTS = 1 << 16,
    POOL_MAX_PAGES = 1 << 20,
    POOL_MAX_POSITIONS = 1 << 22,
    POOL_LEAST_WIDTH = 32, /* bytes, at one position of a paged array */
    POOL_SLOT_ALIGNMENT = 16,
};

/* X(NAME, name): the body -> the body of its DONE. Rows are only ever appended. */
#define REQUESTS(X)                                                                                \
    X(HELLO, hello)                     /* wire_hello -> uopd_device, with a link's descriptor */  \
    X(SHARE, share)                     /* nothing, and no answer; later frames use the link */    \
    X(STATUS, status)                   /* nothing -> JSON text */                                 \
    X(SYNCHRONIZE, synchronize)         /* nothing -> nothing, after all earlier requests */       \
    X(CANCEL, cancel)                   /* nothing; acts even while the request before it runs */  \
    X(BUFFER_CREATE, buffer_create)     /* wire_object */                                          \
    X(BUFFER_DESTROY, buffer_destroy)   /* wire_object */                                          \
    X(WRITE, write)                     /* uopd_view, its data */                                  \
    X(READ, read)                       /* uopd_view -> its data */                                \
    X(PROGRAM_CREATE, program_create)   /* wire_object, an encoded program */                      \
    X(PROGRAM_DESTROY, program_destroy) /* wire_object */                                          \
    X(BATCH_CREATE, batch_create)       /* wire_object, an encoded batch */                        \
    X(BATCH_DESTROY, batch_destroy)     /* wire_object */                                          \
    X(RUN, run)                         /* an encoded batch -> nanoseconds (u64), if timed */      \
    X(REPLAY, replay)                   /* wire_replay -> nanoseconds (u64), if timed */           \
    X(LOOP, loop)                       /* wire_loop -> a ROUND each round, then nothing */        \
    X(TRACE, trace)                     /* wire_trace -> a ROUND for each piece of text */         \
    X(BUFFER_SEAL, buffer_seal)         /* wire_object; nothing may write to it again */           \
    X(SCRATCH_CREATE, scratch_create)   /* wire_object; a buffer that has memory only in a run */  \
    X(MODEL_PUBLISH, model_publish)     /* wire_model -> a sentence on clients that stay behind */ \
    X(MODEL_UNLOAD, model_unload)       /* wire_name */                                            \
    X(MODEL_ATTACH, model_attach)       /* wire_name -> the model's description */                 \
    X(MODEL_DETACH, model_detach)       /* wire_object */                                          \
    X(MODEL_RESET, model_reset)         /* wire_reset; the attachment's state starts again */      \
    X(MODEL_DESCRIBE, model_describe)   /* wire_object -> the description of its present model */  \
    X(MODEL_OFFER, model_offer) /* wire_object -> a secret (u64) that is good for one fork */      \
    X(MODEL_FORK, model_fork)   /* wire_fork -> the model's description */

#define REQUEST_CODE(NAME, name) REQUEST_##NAME,
enum request { REQUESTS(REQUEST_CODE) REQUEST_COUNT };

/* A reply carries its request's serial. Replies that wait for the device keep their order among
 * themselves; those to STATUS and the CREATE and DESTROY requests may overtake them. */
enum reply {
    REPLY_DONE = 0x100, /* only if the request has FRAME_ANSWER */
    REPLY_ERROR,        /* a u32 uopd_status, then text; always, and in place of DONE */
    REPLY_ROUND,        /* part of a streamed answer */
    REPLY_NOTICE,       /* a sentence for the user, with serial 0 */
};

enum frame_flag {
    FRAME_ANSWER = 1,   /* the client waits for this request */
    FRAME_TIMED = 2,    /* RUN and REPLAY: use compiled code, and answer with the time */
    FRAME_CALL = 4,     /* it is a call's first, so an attachment may move to a newer model */
    FRAME_ONLOOKER = 8, /* HELLO: it will only ask for STATUS, so no limit of sessions applies */
};

struct frame {
    uint32_t size;
    uint16_t type, flags;
    uint64_t serial; /* from 1; an error with serial 0 ends the session */
};

struct wire_hello {
    uint32_t magic, version;
};

struct wire_object {
    uint64_t id;
    uint64_t size; /* of a new buffer */
};

/* Followed by uopd_view inputs[] and int64_t variables[]. */
struct wire_replay {
    uint64_t batch;
    uint32_t input_count, variable_count;
};

/* Each round replays the batch, sends the outputs, copies each feed's source to its target, and
 * adds its step to each variable. The loop ends after `rounds`, or after a round whose outputs,
 * laid end to end, hold one of the stop values in the `stop_size` bytes at `stop_offset`. It
 * also ends after any round if another request waits behind it.
 *
 * Followed by uopd_view outputs[], uopd_view feeds[][2] (target, source), uint64_t stops[], a
 * wire_replay with its arrays, and int64_t steps[variable_count]. */
struct wire_loop {
    uint64_t rounds;
    uint32_t output_count, feed_count;
    uint32_t stop_count, stop_offset, stop_size, unused;
};

struct wire_trace {
    uint64_t milliseconds;
};

/* ---- Resident models ---- */

#define MODEL_NAME_RULE                                                                            \
    "a model's name has 1 to 63 letters, digits and \"._-\", and starts with a letter or digit"
bool is_model_name(const char *name);

/* Names are each user's own. With this for `user`, a name is the session's user's; but one that is
 * attached to may also be that of a model which root or the daemon's user has shared. */
#define WIRE_ANY_USER UINT32_MAX

struct wire_name {
    uint64_t id; /* of a new attachment */
    char name[WIRE_NAME_SIZE];
    uint32_t user, unused;
};

struct wire_reset {
    uint64_t id;
    uint64_t stays; /* 1 if it is not to move to a newer model */
};

/* Makes an attachment whose state is a copy of that which a session of the same user has offered.
 */
struct wire_fork {
    uint64_t id, secret;
};

/* How much state a model's pools have room for. Slot 0 and page 0 are no one's. */
struct wire_pool {
    uint32_t slots, pages;
    uint32_t positions;  /* of each paged buffer */
    uint32_t page_table; /* the place, from 1, of the buffer that lists an attachment's pages */
};

/* Gives stored batches of the session, and what they use, a name that outlives it.
 *
 * Followed by wire_model_buffer buffers[], wire_entry entries[], wire_port ports[],
 * wire_array arrays[], and a description of any form, which the daemon only hands to those who
 * attach. */
struct wire_model {
    char name[WIRE_NAME_SIZE];
    uint32_t buffer_count, entry_count, port_count, array_count;
    uint32_t user;
    uint16_t share;     /* as in uopd_publish_options */
    uint16_t transient; /* 1 if it goes once its publisher has left and no one is attached */
    struct wire_pool pool;
};

/* What an attachment gets of a buffer. The first three seal it, as the last does. */
enum wire_role {
    ROLE_STORED, /* the very buffer if no entry writes to it, and otherwise a copy */
    ROLE_STATE,  /* a copy */
    ROLE_SEED,   /* a copy whose second u32 no other attachment has */
    ROLE_ZEROS,  /* zeros */
    ROLE_PORT,   /* zeros; it holds only what one call writes, and so is not state */
    ROLE_POOL,   /* the very buffer, which entries may write, and clients cannot name */
    ROLE_COUNT,
};

/* Every buffer that an entry names is listed once, unless it is scratch.
 *
 * One that has a `pool` lies in that, in its attachment's slot. Or if it has `lines`, it is an
 * array of the shape (lines, positions, width), and the pool one of (pages, lines, PAGE_POSITIONS,
 * width). Entries then name only the pool, so zeros need no `buffer`: that is 0, and they have a
 * `size`. */
struct wire_model_buffer {
    uint32_t buffer, role;
    uint32_t pool; /* a place in this list, from 1; or 0 */
    uint32_t lines;
    uint64_t size;
};

/* The positions that a call may touch in paged buffers: `more`, plus each variable in the mask;
 * or all, if they are fewer. */
struct wire_reach {
    uint64_t variables, more;
};

/* Calls that wait for entries of one `family`, unless that is 0, may be run as one call of the
 * entry in it that has enough `rows`. Such entries list their ports, inputs first and in one order.
 *
 * Entries that have a `roster` come last, and only the daemon calls them. It writes into that
 * buffer each row's slot and variables, as i32, and passes the largest of each variable. */
struct wire_entry {
    uint32_t batch; /* with no inputs */
    uint32_t family, rows;
    uint32_t input_count, output_count;
    uint32_t roster; /* a place among the buffers, from 1; or 0 */
    uint64_t key;
    struct wire_reach reach;
};

/* An array of the shape (outer, rows, rest), at `offset` in the model's `buffer`th buffer. */
struct wire_port {
    uint32_t buffer, outer;
    uint64_t offset, size;
};

/* Bytes that clients may read and write. An attachment goes on using the indexes of the arrays and
 * entries of the model that it began with. In a newer model each stands for that with the same key.
 */
struct wire_array {
    uint64_t key;
    uint64_t offset, size;
    uint32_t buffer, unused; /* a `buffer` that is not listed makes it one with no bytes */
};

/* With an array's index: it is that in the attachment's present model. */
#define WIRE_PRESENT_ARRAY (1U << 31)

/* For WRITE, READ and LOOP: some bytes of the `index`th array of an attachment. */
static inline struct uopd_view attached_view(uint32_t attachment, uint32_t index, uint64_t offset,
                                             uint64_t size) {
    return (struct uopd_view){WIRE_MAX_ID + attachment, index, offset, size};
}

/* For a wire_replay's `batch`: the `index`th entry of an attachment. */
static inline uint64_t attached_entry(uint32_t attachment, uint32_t index) {
    return (uint64_t)index << 32 | (WIRE_MAX_ID + attachment);
}

static inline size_t frame_length(const struct frame *frame) {
    return sizeof *frame + ROUND_UP((size_t)frame->size, 8);
}

void batch_encode(const struct uopd_batch *batch, struct bytes *wire);

/* Checks the counts against the size. `batch` points into `wire`, which is aligned to 8. */
bool batch_decode(struct cursor wire, struct uopd_batch *batch, struct error *error);

#endif

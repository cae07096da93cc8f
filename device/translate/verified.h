/* A program with what the verifier has proved about it. Translators take nothing else. */
#ifndef UOPD_VERIFIED_H
#define UOPD_VERIFIED_H

#include "protocol/wire/program.h"

#define NO_UOP UINT32_MAX
enum { MAX_GRID_BLOCKS = INT32_MAX, SMALLEST_PREFETCH = 128 << 10 };

__extension__ typedef __int128 wide; /* holds any value of any integer dtype */

/* What a value may differ between. */
enum variance {
    VARIES_NEVER,  /* it follows from constants and scalars */
    VARIES_ROUNDS, /* the rounds of a loop that all threads make alike */
    VARIES_BLOCKS,
    VARIES_WARPGROUPS,
    VARIES_THREADS,
};

struct fact {
    wide least, most; /* an integer's or bool's value lies between these */
    uint8_t zeros;    /* and has this many low bits clear */
    uint8_t variance;
    bool exact;         /* arithmetic that never wraps */
    bool checked;       /* an access that may be out of bounds */
    bool aligned;       /* a vector access, a matrix or a stage whose vectors can move whole */
    bool polled;        /* a loop long enough for its block to pause in, or one around that */
    bool meets;         /* a loop with a meeting inside, or a vote on a pause */
    bool waves;         /* a loop with a shuffle or wmma inside */
    uint32_t loop;      /* the innermost around it, or NO_UOP */
    uint32_t end;       /* a loop's */
    uint32_t slot;      /* an argument's or a stage's number, or where local (bytes) or private
                         * (elements) memory starts */
    uint32_t round_ops; /* a polled loop's */
    uint32_t origin;    /* its number as the client sent it, before any emulation */
};

struct span {
    uint64_t start, end; /* empty if they are equal */
};

static inline void span_extend(struct span *span, struct span bytes) {
    if (span->start == span->end)
        *span = bytes;
    else
        *span = (struct span){MIN(span->start, bytes.start), MAX(span->end, bytes.end)};
}

/* A buffer argument. Everything is in bytes. */
struct parameter {
    uint32_t uop;
    uint32_t alignment, vector_alignment; /* that it needs, and that moving vectors whole needs */
    uint64_t size;
    uint64_t bias; /* compiled code takes its address plus this, and lacks it in its offsets */
    struct span reads, writes;
    double moved; /* by one thread at most, outside branches */
};

/* What one thread may do at most, if it seldom takes a branch. */
struct effort {
    double ops, bytes; /* bytes of buffers */
    double trips;      /* waits for memory that follow one another */
};

struct verified {
    struct program program;
    struct fact *facts;
    struct parameter *buffers;
    uint32_t *scalars; /* their uops */
    uint32_t buffer_count, scalar_count;
    uint32_t grid[3]; /* each axis's extent: a uop, or NO_UOP for 1 */
    uint32_t thread_extents[3], threads;
    uint32_t local_bytes, private_elements, private_bytes;
    uint32_t declared_local_bytes; /* the cell through which values are broadcast follows these */
    uint32_t products, stages, stage_bytes;
    bool meets;    /* the workgroup meets at barriers */
    bool solitary; /* and blocks differ in how often, so it must run one at a time */
    bool pauses;   /* it has a polled loop, and so meets too, to vote on a pause */
    struct effort effort;
};

static inline bool is_block_uniform(const struct fact *fact) {
    return fact->variance <= VARIES_BLOCKS;
}

/* That any scalars give. */
static inline uint32_t most_blocks_of(const struct verified *verified) {
    wide blocks = 1;
    for (unsigned axis = 0; axis < 3; axis++) {
        uint32_t index = verified->grid[axis];
        if (index != NO_UOP)
            blocks = MIN(blocks * MAX(verified->facts[index].most, 0), MAX_GRID_BLOCKS);
    }
    return (uint32_t)blocks;
}

/* Whether each byte of a large buffer is loaded about once. Then no cache gains by keeping it. */
static inline bool is_read_once(const struct verified *verified, const struct parameter *buffer) {
    double bytes = (double)(buffer->reads.end - buffer->reads.start);
    return bytes >= SMALLEST_PREFETCH && !buffer->writes.end &&
           buffer->moved * verified->threads * most_blocks_of(verified) <= 4 * bytes;
}

/* Whether a block's threads must all come to this uop, and in the same order as to the others. */
static inline bool uop_is_meeting(const struct uop *uop) {
    return uop->op == OP_BARRIER || uop->op == OP_BROADCAST || uop->op == OP_PRODUCT ||
           uop->op == OP_STAGE || uop->op == OP_COPY || uop->op == OP_WGMMA;
}

static inline bool uop_is_access(const struct uop *uop) {
    return uop->op == OP_LOAD || uop->op == OP_STORE;
}

/* An access's parts, as uops. `gate` and `value` may be NO_UOP; a load's value is its `otherwise`.
 */
struct access {
    uint32_t memory, index, value, gate;
    unsigned dtype, lanes;
    int64_t offset;
    uint64_t limit; /* index + offset must be below this */
};

static inline struct access access_of(const struct program *program, const struct uop *uop) {
    const uint32_t *sources = uop_sources(program, uop);
    bool store = uop->op == OP_STORE, gated = uop->source_count == 4;
    const struct uop *moved = store ? &program->uops[sources[2]] : uop;
    const struct uop *memory = &program->uops[sources[0]];
    uint64_t elements = (uint64_t)memory->immediate[0] * dtype_info[memory->dtype].size /
                        MAX(dtype_info[moved->dtype].size, 1);
    return (struct access){
        .memory = sources[0],
        .index = sources[1],
        .value = store   ? sources[2]
                 : gated ? sources[3]
                         : NO_UOP,
        .gate = gated ? sources[store ? 3 : 2] : NO_UOP,
        .dtype = moved->dtype,
        .lanes = moved->lanes,
        .offset = uop->immediate[0],
        .limit = elements < moved->lanes ? 0 : elements - moved->lanes + 1,
    };
}

/* The alignment at which a vector moves whole. */
static inline unsigned vector_alignment(unsigned dtype, unsigned lanes) {
    return MIN(dtype_info[dtype].size * lanes, 16);
}

#endif

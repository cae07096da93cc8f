/* The layouts that host and worker share.
 *
 * Work reaches the worker through channels. Each is a ring of work items that the host writes and
 * one workgroup, the dispatcher, copies into device memory. Items are laid out for a fixed number
 * of places. Every place walks the ring in order and runs its share of each item. An item may have
 * a counter behind it, to which a range of places each add one as they pass; a later item waits
 * until that count is full. The workgroups that are resident split the places among them, so one is
 * enough for progress. */
#ifndef UOPD_ABI_H
#define UOPD_ABI_H

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long i64;
typedef unsigned long u64;
typedef float f32;
typedef double f64;

#ifdef __cplusplus
#define ASSERT_SIZE(type, size) static_assert(sizeof(type) == (size), #type)
#else
#define ASSERT_SIZE(type, size) _Static_assert(sizeof(type) == (size), #type)
#endif

enum {
    CHANNELS = 32,
    MAX_PLACES = 320,
    RING_CELLS = 1 << 14,
    WINDOW_CELLS = 512, /* a workgroup reads the ring this much at a time; no item is longer */
    GPU_THREADS = 512,  /* in a workgroup; 1,024 leave too few registers */
    GPU_LOCAL_BYTES = 48 << 10,
    STAGE_CONTROL_BYTES = 2 << 10,    /* that a program with stages takes beside their slots */
    HOPPER_STAGING_BYTES = 210 << 10, /* the most local memory that such a program takes */
    GPU_REGISTERS = 256,              /* of the interpreter, for each thread */
    CPU_LOCAL_BYTES = 1 << 20,
    CPU_REGISTERS = 1 << 20, /* for all the threads of a block */
    COPY_BLOCK_BYTES = 16 << 10,
    GPU_SLICE_OPS = 1 << 14, /* that a thread runs before its block may pause */
    CPU_SLICE_OPS = 1 << 21,
    TRACE_EVENTS = 1 << 14,
};

/* Rings are measured in cells. A position counts cells from a channel's start, and wraps. */
struct __attribute__((aligned(16))) cell {
    u64 low, high;
};

enum item_kind {
    ITEM_COMPILED,    /* code: an entry of the generation */
    ITEM_INTERPRETED, /* code: the address of bytecode */
    ITEM_COPY,        /* arguments: target, source (0 for zeros), size */
    ITEM_COMPLETION,  /* code: the host address at which to write the time */
};

enum item_flag {
    ITEM_WAITS = 1,
    ITEM_QUICK = 2,       /* it is compiled, and a share is no more than a chunk */
    ITEM_CANCELLABLE = 4, /* skipped while the channel is cancelled */
    ITEM_TRACED = 8,
    ITEM_PAUSES = 16, /* its last cell has an address, and how many bytes there each place has */
};

/* Followed by its arguments, a u64 each: addresses of buffers, then scalars. A place that only
 * passes it reads the first cell alone. */
struct __attribute__((aligned(16))) item {
    u16 cells;
    u8 kind, flags;
    u16 place, places;                 /* it runs on these, */
    u16 counter_place, counter_places; /* and these add to its counter */
    u32 wait_count;                    /* it starts once `wait_counter` has counted to this */
    u32 blocks, share;                 /* in all, and for each place */
    u32 chunk, chunk_ns; /* blocks that run without a pause, and about how long they take */
    u64 code;
    u16 wait_counter;
    u16 prefetches; /* how many of its last cells each hold a struct prefetch */
    u32 grid_x, grid_y;
};
ASSERT_SIZE(struct item, 64);

/* A prefetch names weights that this item or a later one will read, which places bring into the
 * cache while they wait. The nth of `places` takes `pitch` bytes, from `address + n * pitch` on. */
struct prefetch {
    u64 address;
    u32 pitch;
    u16 place, places;
};
ASSERT_SIZE(struct prefetch, sizeof(struct cell));

/* These limit one place's prefetches for one item. All places together then stay within half of
 * the chip's cache. */
enum { ITEM_PREFETCHES = 3, MAX_PREFETCH_BYTES = 192 << 10 };

/* Each item in a ring has a counter of its own. Counts only grow, and wrap. */
enum { ITEM_CELLS = 4, COUNTERS = RING_CELLS / ITEM_CELLS };
#define COUNTER_AT(position) ((position) / ITEM_CELLS % COUNTERS)
struct __attribute__((aligned(32))) counter {
    u32 count;
};

/* A doorbell is a channel's tail in its low half, and in its high half these. */
#define DOORBELL_CANCEL (1UL << 63)
#define DOORBELL_TURN_NS(doorbell) ((u32)((doorbell) >> 32) & 0x7fffffff)

struct __attribute__((aligned(64))) report {
    u64 fault;    /* of the latest failed check: its item's position << 32 | its uop + 1 */
    u32 consumed; /* every place has come this far */
};

/* The host ends a launch by writing its number to the doorbell after the channels'. */
enum { PARK_DOORBELL = CHANNELS };

/* In host memory. */
struct mailbox {
    u64 doorbells[CHANNELS + 1];
    __attribute__((aligned(64))) u32 ending; /* the worker's word that this launch ends */
    struct report reports[CHANNELS];
    struct cell rings[CHANNELS][RING_CELLS];
};
ASSERT_SIZE(struct mailbox, 384 + CHANNELS * (64 + RING_CELLS * 16));

/* On the board, the doorbell after the channels' has a bit for each that has work, and these. */
enum { ATTENTION = CHANNELS };
#define ATTENTION_LEAVE (1UL << CHANNELS)
#define ATTENTION_CANCEL (2UL << CHANNELS)

#define RESUME_PAUSED (1U << 31) /* with the blocks done: the next ones have begun */

/* In device memory. It starts as zeros, and carries all state from one launch to the next. */
struct board {
    u64 doorbells[CHANNELS + 1];
    __attribute__((aligned(128))) u32 arrivals[2]; /* by the launch's parity */
    u32 consumed[CHANNELS];                        /* as in the reports */
    u64 roll;                                      /* the launch << 32 | how many take part */
    __attribute__((aligned(128))) u32 progress[CHANNELS][MAX_PLACES];
    u64 resume[CHANNELS][MAX_PLACES]; /* an unfinished item's position << 32 | blocks done */
    struct counter counters[CHANNELS][COUNTERS];
    struct cell rings[CHANNELS][RING_CELLS];
};

#define TRACE_UNFINISHED (1UL << 63) /* with an event's code: the share goes on in a later turn */

struct trace_event {
    u64 code, reached, started, ended;
};

/* One for each place's workgroup, in host memory. */
struct trace_log {
    u64 count;
    struct trace_event events[TRACE_EVENTS];
};

/* The worker's one argument. */
struct launch {
    u64 mailbox, board, trace_logs;
    u32 number, workgroups, places;
    u32 roll_call_ns, idle_ns, lifetime_ns;
};
ASSERT_SIZE(struct launch, 48);

/* What the worker and a program that can pause tell each other. pause.h tells the scheme. */
struct pause {
    u64 memory;            /* the place's: local memory, and then a row of words for each value */
    u64 attention, others; /* a word's address, and the bits in it that call the workgroup away */
    u32 slice_ops;
    u32 resumes;
    u32 paused; /* the program's answer: one more than the block to go on from, or 0 */
};

/* A native launch's one argument. */
enum { NATIVE_ARGUMENTS = 64 };
struct native_launch {
    struct item item;
    u64 arguments[NATIVE_ARGUMENTS];
    u64 fault; /* an address in the mailbox */
    u32 position, first, end, unused;
};

/* An operand with this bit is an index into the constants, not a register. */
#define OPERAND_CONSTANT 0x80000000U

enum instruction_flag {
    ACCESS_LOCAL = 1,
    ACCESS_PRIVATE = 2,
    LOOP_POLLED = 1,
    LOOP_MEETS = 2, /* the whole workgroup goes round it together */
};

/* A uop on single values. Registers hold integers extended to 64 bits, and floats as their bits. */
struct __attribute__((aligned(16))) instruction {
    u8 op, dtype, source_dtype, flags;
    u32 out, a, b, c;
    u32 base; /* an access: its argument, or where its memory starts; a loop: where to jump */
    u32 uop, lane;
    u64 offset, limit; /* an access is `lane` past a + offset, which must be below limit */
};
ASSERT_SIZE(struct instruction, 48);

/* Followed by its instructions, and then its constants. */
struct __attribute__((aligned(16))) bytecode {
    u32 instructions, registers, zeroed_registers;
    u32 cursor; /* the register that has a thread's next instruction */
    u32 threads, groups, local_bytes, meets;
};

/* An interpreted wmma takes its matrices from the first registers, and leaves the result in C. */
enum { WMMA_A = 0, WMMA_B = 16, WMMA_C = 32, WMMA_REGISTERS = 40 };

#endif

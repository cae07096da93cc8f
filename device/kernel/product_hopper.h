/* The `product` op on Hopper. Two loader waves keep a ring of stages full, through the copy engine,
 * and the block's four teams of 128 threads multiply from there by wgmma. No barrier parts the
 * steps: each stage has one latch that opens when it is full, and one when it is spent.
 *
 * A team sums 64 by 128 results. If the tile has fewer such parts than teams, they share out each
 * step's depth. At the end all meet in local memory, where sums take the layout of the wire. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum {
    SLICE = 16, /* of k, in one wgmma */
    WAVES = GPU_THREADS / 32,
    TEAMS = 4,
    TEAM_COLUMNS = 128,
    TEAM_SUMS = 64,           /* a thread's */
    PITCH = TEAM_COLUMNS + 8, /* of a team's results: its rows start in different banks */
    RING_BYTES = 144 << 10,   /* the latches and the drafts of two maps follow it */
};
static_assert(SWIZZLE_BYTES + RING_BYTES + 3 * MAP_BYTES <= HOPPER_STAGING_BYTES);
static_assert(TEAMS * SQUARE * PITCH * sizeof(f32) <= RING_BYTES);

/* wgmma finds a slice by a descriptor, in units of 16 bytes. Its low word has the address and the
 * distance between squares, and its high word the distance between eight lines, and the swizzle. */
template <class M> constexpr u32 SLICE_STEP = (M::ACROSS_K ? LINE_BYTES : 2) * SLICE / 16;
template <class M> DEVICE u32 low_word(u32 squares, u32 slice) {
    return (squares / 16 & 0x3fff) + slice * SLICE_STEP<M> + (SQUARE_BYTES / 16 << 16);
}
template <class M> DEVICE u64 descriptor(u32 low, u32 slice) {
    return (u64)(SWIZZLE_BYTES / 16 | 1U << 30) << 32 | (low + slice * SLICE_STEP<M>);
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[(at) + 1]), "+f"(sums[(at) + 2]), "+f"(sums[(at) + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4((at) + 4), SUMS_4((at) + 8), SUMS_4((at) + 12)
#define SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
#define WGMMA(dtype)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." dtype "." dtype " {"               \
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"  \
                 "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,"    \
                 "%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,"    \
                 "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;"                                  \
                 : SUMS                                                                            \
                 : "l"(descriptor<A>(a, slice)), "l"(descriptor<B>(b, slice)),                     \
                   "n"((int)A::ACROSS_K), "n"((int)B::ACROSS_K)                                    \
                 : "memory")

/* Starts to add the products of some slices of a stage. Until `await_sums`, they are off limits. */
template <bool BF16, u32 SLICES, class A, class B>
DEVICE void start_sums(f32 (&sums)[TEAM_SUMS], u32 a, u32 b) {
    asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory");
#pragma unroll
    for (u32 slice = 0; slice < SLICES; slice++) {
        if constexpr (BF16)
            WGMMA("bf16");
        else
            WGMMA("f16");
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the PENDING latest steps. */
template <u32 PENDING> DEVICE void await_sums(f32 (&sums)[TEAM_SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned %64;" : SUMS : "n"(PENDING) : "memory");
}

/* Adds up the teams' sums, and gives each thread its own. */
template <u32 ROWS, u32 COLUMNS>
DEVICE void hand_over(const f32 (&sums)[TEAM_SUMS], f32 *results, u32 staging) {
    constexpr u32 PARTS = ROWS / SQUARE * (COLUMNS / TEAM_COLUMNS), ACROSS = COLUMNS / CHUNK;
    f32 *cells = (f32 *)__cvta_shared_to_generic(staging);
    u32 thread = thread_index();
    f32 *own = cells + (thread / 32 * 16 + thread % 32 / 4) * PITCH + thread % 4 * 2;
#pragma unroll
    for (u32 i = 0; i < TEAM_SUMS; i += 2)
        *(float2 *)(own + i / 2 % 2 * 8 * PITCH + i / 4 * 8) = {sums[i], sums[i + 1]};
    barrier();
    u32 column = thread % ACROSS * CHUNK;
    own = cells + (column / TEAM_COLUMNS * ROWS + thread / ACROSS) * PITCH + column % TEAM_COLUMNS;
#pragma unroll
    for (u32 i = 0; i < ROWS * COLUMNS / GPU_THREADS; i += 4) {
#pragma unroll
        for (u32 team = 0; team < TEAMS; team += PARTS) {
            u32 row = team * SQUARE + i / CHUNK * (GPU_THREADS / ACROSS);
            float4 part = *(const float4 *)(own + row * PITCH + i % CHUNK);
#pragma unroll
            for (u32 j = 0; j < 4; j++)
                results[i + j] = team ? results[i + j] + (&part.x)[j] : (&part.x)[j];
        }
    }
}

/* The stages, as one wave sees them. If a matrix cannot be mapped, every wave is a loader. */
template <u32 ROWS, u32 COLUMNS, class A, class B> struct ring {
    static constexpr u32 A_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
    static constexpr u32 STAGES = RING_BYTES / STAGE_BYTES;
    static constexpr bool MAPPED = CAN_MAP<A> && CAN_MAP<B>;
    static constexpr u32 LOADERS = MAPPED ? 2 : WAVES;
    A a;
    B b;
    u32 depth, start, wave;
    u64 map;

    __device__ u32 full(u32 stage) const {
        return start + RING_BYTES + stage * 16;
    }
    __device__ u32 spent(u32 stage) const {
        return full(stage) + 8;
    }

    __device__ __forceinline__ void open(void) {
        barrier(); /* the last product's results have been read */
        if (u32 stage = thread_index(); stage < STAGES)
            latch_create(full(stage), LOADERS), latch_create(spent(stage), WAVES);
        if constexpr (MAPPED) {
            u32 draft = start + RING_BYTES + (1 + wave) * MAP_BYTES;
            if (wave == 0 && depth) map = map_matrix<ROWS>(a, depth, 0, draft);
            if (wave == 1 && depth) map = map_matrix<COLUMNS>(b, depth, 1, draft);
        }
        ORDERED("fence.proxy.async;"); /* the engine sees no plain store without this */
        barrier();
    }

    __device__ __forceinline__ void load(u32 stage, u32 k) const {
        u32 squares = start + stage * STAGE_BYTES;
        if constexpr (!MAPPED) {
            copy_squares<ROWS>(squares, a, k, depth);
            copy_squares<COLUMNS>(squares + A_BYTES, b, k, depth);
            finish_copies(full(stage));
        } else if (wave == 0) {
            order_squares<ROWS>(squares, a, map, k, full(stage));
        } else {
            order_squares<COLUMNS>(squares + A_BYTES, b, map, k, full(stage));
        }
    }

    /* This wave is done with a stage, which next holds the step at `k`. */
    __device__ __forceinline__ void recycle(u32 stage, u32 phase, u32 k) const {
        latch_arrive(spent(stage));
        if (wave >= LOADERS || k >= depth) return;
        latch_await(spent(stage), phase);
        load(stage, k);
    }

    __device__ __forceinline__ void close(void) const {
        barrier();
        if (u32 stage = thread_index(); stage < STAGES)
            latch_destroy(full(stage)), latch_destroy(spent(stage));
    }
};

template <u32 ROWS, u32 COLUMNS, bool BF16, class A, class B>
DEVICE void product(f32 *results, u8 *local, A a, B b, u32 depth) {
    constexpr u32 DOWN = ROWS / SQUARE, PARTS = DOWN * (COLUMNS / TEAM_COLUMNS);
    constexpr u32 SLICES = SQUARE / SLICE * PARTS / TEAMS;
    u32 start = ((u32)__cvta_generic_to_shared(local) + SWIZZLE_BYTES - 1) & -SWIZZLE_BYTES;
    u32 wave = __shfl_sync(~0U, thread_index() / 32, 0); /* so that it is known to be uniform */
    if (!a.length || !b.length) depth = 0;               /* a map cannot be empty */
    ring<ROWS, COLUMNS, A, B> ring = {a, b, depth, start, wave};
    u32 team = wave / (WAVES / TEAMS), slice = team / PARTS * SLICES;
    u32 own_a = low_word<A>(start + team % DOWN * SQUARE_BYTES, slice);
    u32 own_b =
        low_word<B>(start + ring.A_BYTES + team % PARTS / DOWN * TEAM_COLUMNS * LINE_BYTES, slice);

    f32 sums[TEAM_SUMS] = {};
    ring.open();
#pragma nounroll
    for (u32 stage = 0; wave < ring.LOADERS && stage < ring.STAGES && stage * SQUARE < depth;
         stage++)
        ring.load(stage, stage * SQUARE);
#pragma nounroll
    for (u32 k = 0, stage = 0, phase = 0; k < depth; k += SQUARE) {
        u32 shift = stage * ring.STAGE_BYTES / 16;
        latch_await(ring.full(stage), phase);
        start_sums<BF16, SLICES, A, B>(sums, own_a + shift, own_b + shift);
        await_sums<1>(sums);
        u32 previous = (stage ? stage : ring.STAGES) - 1;
        if (k) ring.recycle(previous, stage ? phase : phase ^ 1, k + (ring.STAGES - 1) * SQUARE);
        if (++stage == ring.STAGES) stage = 0, phase ^= 1;
    }
    await_sums<0>(sums);
    ring.close();
    hand_over<ROWS, COLUMNS>(sums, results, start);
}

#endif

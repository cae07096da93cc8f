/* The `product` op on Hopper. Two loader waves keep a ring of slots full by TMA, and the block's
 * four warpgroups of 128 threads multiply from there by wgmma. No barrier parts the steps: each
 * slot has one mbarrier that opens when it is full, and one when it is spent.
 *
 * A slot is made of boxes of 64 by 64 elements, whose lines run as the buffer's do. Where the lines
 * run along k, TMA copies all of a matrix's boxes as one taller box.
 *
 * A warpgroup sums 64 by 128 results. If the tile has fewer such parts than warpgroups, they share
 * out each step's depth. At the end all meet in local memory, where sums take the layout of the
 * wire. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum {
    BOX_SIDE = LINE,
    BOX_BYTES = BOX_SIDE * LINE_BYTES,
    WARPGROUPS = 4,
    WARPGROUP_COLUMNS = 128,
    WARPGROUP_SUMS = 64,           /* that each thread holds */
    PITCH = WARPGROUP_COLUMNS + 8, /* of a warpgroup's results: its rows start in different banks */
    RING_BYTES = 144 << 10,        /* the mbarriers and the drafts of two maps follow it */
};
static_assert(SWIZZLE_BYTES + RING_BYTES + 3 * MAP_BYTES <= HOPPER_STAGING_BYTES);
static_assert(WARPGROUPS * BOX_SIDE * PITCH * sizeof(f32) <= RING_BYTES);

/* ---- Loading by TMA, which one thread of a wave starts ---- */

template <u32 SIDE, class M> DEVICE u64 map_matrix(M matrix, u32 depth, u32 which, u32 draft) {
    if constexpr (M::ACROSS_K)
        return find_map<BOX_SIDE, M::K_STEP, false>(which, draft, matrix.elements, depth,
                                                    matrix.length);
    else
        return find_map<SIDE, M::LINE_STEP, false>(which, draft, matrix.elements, matrix.length,
                                                   depth);
}

/* Asks TMA for SIDE by 64 elements from `k` on. The wave counts as arrived at the mbarrier `full`
 * once they have been copied. */
template <u32 SIDE, class M>
DEVICE void order_boxes(u32 boxes, M matrix, u64 map, u32 k, u32 full) {
    if (thread_index() % 32 == 0) {
        mbarrier_expect(full, SIDE * LINE_BYTES);
#pragma unroll
        for (u32 at = 0; at < SIDE; at += M::ACROSS_K ? BOX_SIDE : SIDE)
            ORDERED("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, {%2, %3}], [%4];",
                    "r"(boxes + at * LINE_BYTES), "l"(map),
                    "r"(M::ACROSS_K ? matrix.first + at : k), "r"(M::ACROSS_K ? k : matrix.first),
                    "r"(full));
    }
    __syncwarp();
}

/* ---- Loading without TMA: every thread copies a chunk of each box ---- */

template <class M> DEVICE void copy_chunk(u32 cell, const u16 *from, u32 count) {
    if constexpr (M::IN_CHUNKS) {
        ORDERED("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(cell),
                "l"(__cvta_generic_to_global(from)), "r"(count * 2));
    } else {
        for (u32 i = 0; i < CHUNK; i++)
            ((u16 *)__cvta_shared_to_generic(cell))[i] =
                i < count ? from[i * (M::ACROSS_K ? M::LINE_STEP : M::K_STEP)] : 0;
    }
}

template <u32 SIDE, class M> DEVICE void copy_boxes(u32 boxes, M matrix, u32 k, u32 depth) {
    u32 line = thread_index() / CHUNK, chunk = thread_index() % CHUNK;
    u32 cell = boxes + line * LINE_BYTES + (chunk ^ line % CHUNK) * 16;
    u32 i = matrix.first + (M::ACROSS_K ? chunk * CHUNK : line);
    k += M::ACROSS_K ? line : chunk * CHUNK;
    const u16 *from = matrix.elements + i * M::LINE_STEP + k * M::K_STEP;
#pragma unroll
    for (u32 at = 0; at < SIDE; at += BOX_SIDE) {
        i32 along_side = (i32)(matrix.length - i - at), along_k = (i32)(depth - k);
        copy_chunk<M>(cell + at * LINE_BYTES, from + at * M::LINE_STEP,
                      M::ACROSS_K ? elements_inside(along_side, along_k)
                                  : elements_inside(along_k, along_side));
    }
}

DEVICE void finish_copies(u32 full) {
    ORDERED("cp.async.wait_all;\nfence.proxy.async.shared::cta;");
    mbarrier_arrive(full);
}

/* ---- Multiplying ---- */

template <class M> using boxes_of = tile_address<M::ACROSS_K, BOX_BYTES>;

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
                 : "l"(a.descriptor(slice)), "l"(b.descriptor(slice)), "n"((int)A::ACROSS_K),      \
                   "n"((int)B::ACROSS_K)                                                           \
                 : "memory")

/* Starts to multiply some slices of a slot into `sums`, which are off limits until `await_sums`. */
template <bool BF16, u32 SLICES, class A, class B>
DEVICE void start_sums(f32 (&sums)[WARPGROUP_SUMS], boxes_of<A> a, boxes_of<B> b) {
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
template <u32 PENDING> DEVICE void await_sums(f32 (&sums)[WARPGROUP_SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned %64;" : SUMS : "n"(PENDING) : "memory");
}

/* Adds up the warpgroups' sums, and gives each thread its own. */
template <u32 ROWS, u32 COLUMNS>
DEVICE void hand_over(const f32 (&sums)[WARPGROUP_SUMS], f32 *results, u32 staging) {
    constexpr u32 PARTS = ROWS / BOX_SIDE * (COLUMNS / WARPGROUP_COLUMNS), ACROSS = COLUMNS / CHUNK;
    f32 *cells = (f32 *)__cvta_shared_to_generic(staging);
    u32 thread = thread_index();
    f32 *own = cells + (thread / 32 * 16 + thread % 32 / 4) * PITCH + thread % 4 * 2;
#pragma unroll
    for (u32 i = 0; i < WARPGROUP_SUMS; i += 2)
        *(float2 *)(own + i / 2 % 2 * 8 * PITCH + i / 4 * 8) = {sums[i], sums[i + 1]};
    barrier();
    u32 column = thread % ACROSS * CHUNK;
    own = cells + (column / WARPGROUP_COLUMNS * ROWS + thread / ACROSS) * PITCH +
          column % WARPGROUP_COLUMNS;
#pragma unroll
    for (u32 i = 0; i < ROWS * COLUMNS / GPU_THREADS; i += 4) {
#pragma unroll
        for (u32 warpgroup = 0; warpgroup < WARPGROUPS; warpgroup += PARTS) {
            u32 row = warpgroup * BOX_SIDE + i / CHUNK * (GPU_THREADS / ACROSS);
            float4 part = *(const float4 *)(own + row * PITCH + i % CHUNK);
#pragma unroll
            for (u32 j = 0; j < 4; j++)
                results[i + j] = warpgroup ? results[i + j] + (&part.x)[j] : (&part.x)[j];
        }
    }
}

/* The slots, as one wave sees them. If a matrix cannot be mapped, every wave is a loader. */
template <u32 ROWS, u32 COLUMNS, class A, class B> struct ring {
    static constexpr u32 A_BYTES = ROWS * LINE_BYTES, SLOT_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
    static constexpr u32 SLOTS = RING_BYTES / SLOT_BYTES;
    static constexpr bool MAPPED = CAN_MAP<A> && CAN_MAP<B>;
    static constexpr u32 LOADERS = MAPPED ? 2 : WAVES;
    A a;
    B b;
    u32 depth, start, wave;
    u64 map;

    __device__ u32 full(u32 slot) const {
        return start + RING_BYTES + slot * 16;
    }
    __device__ u32 spent(u32 slot) const {
        return full(slot) + 8;
    }

    __device__ __forceinline__ void open(void) {
        barrier(); /* the last product's results have been read */
        if (u32 slot = thread_index(); slot < SLOTS)
            mbarrier_create(full(slot), LOADERS), mbarrier_create(spent(slot), WAVES);
        if constexpr (MAPPED) {
            u32 draft = start + RING_BYTES + (1 + wave) * MAP_BYTES;
            if (wave == 0 && depth) map = map_matrix<ROWS>(a, depth, 0, draft);
            if (wave == 1 && depth) map = map_matrix<COLUMNS>(b, depth, 1, draft);
        }
        ORDERED("fence.proxy.async;"); /* TMA sees no plain store without this */
        barrier();
    }

    __device__ __forceinline__ void load(u32 slot, u32 k) const {
        u32 boxes = start + slot * SLOT_BYTES;
        if constexpr (!MAPPED) {
            copy_boxes<ROWS>(boxes, a, k, depth);
            copy_boxes<COLUMNS>(boxes + A_BYTES, b, k, depth);
            finish_copies(full(slot));
        } else if (wave == 0) {
            order_boxes<ROWS>(boxes, a, map, k, full(slot));
        } else {
            order_boxes<COLUMNS>(boxes + A_BYTES, b, map, k, full(slot));
        }
    }

    /* This wave is done with a slot, which next holds the step at `k`. */
    __device__ __forceinline__ void recycle(u32 slot, u32 phase, u32 k) const {
        mbarrier_arrive(spent(slot));
        if (wave >= LOADERS || k >= depth) return;
        mbarrier_await(spent(slot), phase);
        load(slot, k);
    }

    __device__ __forceinline__ void close(void) const {
        barrier();
        if (u32 slot = thread_index(); slot < SLOTS)
            mbarrier_destroy(full(slot)), mbarrier_destroy(spent(slot));
    }
};

template <u32 ROWS, u32 COLUMNS, bool BF16, class A, class B>
DEVICE void product(f32 *results, u8 *local, A a, B b, u32 depth) {
    constexpr u32 DOWN = ROWS / BOX_SIDE, PARTS = DOWN * (COLUMNS / WARPGROUP_COLUMNS);
    constexpr u32 SLICES = BOX_SIDE / SLICE * PARTS / WARPGROUPS;
    u32 start = aligned_for_panels(local);
    u32 wave = uniform(thread_index() / 32);
    if (!a.length || !b.length) depth = 0; /* a map cannot be empty */
    ring<ROWS, COLUMNS, A, B> ring = {a, b, depth, start, wave};
    u32 warpgroup = wave / (WAVES / WARPGROUPS), slice = warpgroup / PARTS * SLICES;
    auto own_a = boxes_of<A>::at(start + warpgroup % DOWN * BOX_BYTES).from_slice(slice);
    auto own_b = boxes_of<B>::at(start + ring.A_BYTES +
                                 warpgroup % PARTS / DOWN * WARPGROUP_COLUMNS * LINE_BYTES)
                     .from_slice(slice);

    f32 sums[WARPGROUP_SUMS] = {};
    ring.open();
#pragma nounroll
    for (u32 slot = 0; wave < ring.LOADERS && slot < ring.SLOTS && slot * BOX_SIDE < depth; slot++)
        ring.load(slot, slot * BOX_SIDE);
#pragma nounroll
    for (u32 k = 0, slot = 0, phase = 0; k < depth; k += BOX_SIDE) {
        u32 shift = slot * ring.SLOT_BYTES;
        mbarrier_await(ring.full(slot), phase);
        start_sums<BF16, SLICES, A, B>(sums, own_a.past(shift), own_b.past(shift));
        await_sums<1>(sums);
        u32 previous = (slot ? slot : ring.SLOTS) - 1;
        if (k) ring.recycle(previous, slot ? phase : phase ^ 1, k + (ring.SLOTS - 1) * BOX_SIDE);
        if (++slot == ring.SLOTS) slot = 0, phase ^= 1;
    }
    await_sums<0>(sums);
    ring.close();
    hand_over<ROWS, COLUMNS>(sums, results, start);
}

#endif

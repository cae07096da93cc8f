/* The `product` op on Hopper. Asynchronous copies bring the operands into a ring of stages in local
 * memory, and the block's four teams of 128 threads multiply them from there by wgmma.
 *
 * A team sums 64 by 128 results. If the tile has fewer such parts than teams, they share out each
 * step's depth. At the end all meet in local memory, where sums take the layout of the wire.
 *
 * A stage is made of squares of 64 lines of 64 elements. A line runs along k, or along m or n if
 * the buffer does. Its eight chunks of 16 bytes are permuted by the line's number, as wgmma's
 * 128-byte swizzle has it. Each thread copies one chunk of each square. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

enum {
    SQUARE = 64,
    LINE_BYTES = SQUARE * 2,
    SQUARE_BYTES = SQUARE * LINE_BYTES,
    SWIZZLE_BYTES = 8 * LINE_BYTES, /* the pattern's period, to which squares are aligned */
    SLICE = 16,                     /* of k, in one wgmma */
    TEAMS = 4,
    TEAM_COLUMNS = 128,
    TEAM_SUMS = 64,           /* a thread's */
    PITCH = TEAM_COLUMNS + 8, /* of a team's results: its rows start in different banks */
};

template <class M> DEVICE void copy_chunk(u32 cell, const u16 *from, u32 count) {
    if constexpr (M::IN_CHUNKS) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cell),
                     "l"(__cvta_generic_to_global(from)), "r"(count * 2)
                     : "memory");
    } else {
        for (u32 i = 0; i < CHUNK; i++)
            ((u16 *)__cvta_shared_to_generic(cell))[i] =
                i < count ? from[i * (M::ACROSS_K ? M::LINE_STEP : M::K_STEP)] : 0;
    }
}

/* Starts to copy SIDE by 64 elements from `k` on. What lies outside the matrix becomes zero. */
template <u32 SIDE, class M> DEVICE void copy_squares(u32 squares, M matrix, u32 k, u32 depth) {
    u32 line = thread_index() / CHUNK, chunk = thread_index() % CHUNK;
    u32 cell = squares + line * LINE_BYTES + (chunk ^ line % CHUNK) * 16;
    u32 i = matrix.first + (M::ACROSS_K ? chunk * CHUNK : line);
    k += M::ACROSS_K ? line : chunk * CHUNK;
    const u16 *from = matrix.elements + i * M::LINE_STEP + k * M::K_STEP;
#pragma unroll
    for (u32 at = 0; at < SIDE; at += SQUARE) {
        i32 along_side = (i32)(matrix.length - i - at), along_k = (i32)(depth - k);
        copy_chunk<M>(cell + at * LINE_BYTES, from + at * M::LINE_STEP,
                      M::ACROSS_K ? elements_inside(along_side, along_k)
                                  : elements_inside(along_k, along_side));
    }
}

/* wgmma finds a slice by a descriptor, in units of 16 bytes. Its low word has the address and the
 * distance between squares, and its high word the distance between eight lines, and the swizzle. */
template <class M> constexpr u32 SLICE_STEP = SLICE *(M::ACROSS_K ? LINE_BYTES : 2) / 16;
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

DEVICE void await_sums(f32 (&sums)[TEAM_SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
}

/* Waits for all but the PENDING latest stages, and shows them to every team's wgmma. */
template <u32 PENDING> DEVICE void await_stage(void) {
    asm volatile("cp.async.wait_group %0;\nfence.proxy.async.shared::cta;" ::"n"(PENDING)
                 : "memory");
    barrier();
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

template <u32 ROWS, u32 COLUMNS, bool BF16, class A, class B>
DEVICE void product(f32 *results, u8 *local, A a, B b, u32 depth) {
    constexpr u32 A_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
    constexpr u32 STAGES = (HOPPER_STAGING_BYTES - SWIZZLE_BYTES) / STAGE_BYTES;
    constexpr u32 DOWN = ROWS / SQUARE, PARTS = DOWN * (COLUMNS / TEAM_COLUMNS);
    constexpr u32 SLICES = SQUARE / SLICE * PARTS / TEAMS;
    static_assert(TEAMS * SQUARE * PITCH * 4 + SWIZZLE_BYTES <= HOPPER_STAGING_BYTES);
    u32 staging = ((u32)__cvta_generic_to_shared(local) + SWIZZLE_BYTES - 1) & -SWIZZLE_BYTES;
    u32 team = __shfl_sync(~0U, thread_index() / (GPU_THREADS / TEAMS), 0); /* known as uniform */
    u32 slice = team / PARTS * SLICES;
    u32 own_a = low_word<A>(staging + team % DOWN * SQUARE_BYTES, slice);
    u32 own_b =
        low_word<B>(staging + A_BYTES + team % PARTS / DOWN * TEAM_COLUMNS * LINE_BYTES, slice);
    auto fetch = [&](u32 stage, u32 k) {
        if (k < depth) {
            copy_squares<ROWS>(staging + stage * STAGE_BYTES, a, k, depth);
            copy_squares<COLUMNS>(staging + stage * STAGE_BYTES + A_BYTES, b, k, depth);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    f32 sums[TEAM_SUMS] = {};
    barrier(); /* the last product's results have been read */
    for (u32 stage = 0; stage < STAGES - 1; stage++) fetch(stage, stage * SQUARE);
#pragma nounroll
    for (u32 k = 0, stage = 0, spent = STAGES - 1; k < depth; k += SQUARE) {
        u32 shift = stage * STAGE_BYTES / 16;
        await_stage<STAGES - 2>();
        start_sums<BF16, SLICES, A, B>(sums, own_a + shift, own_b + shift);
        fetch(spent, k + (STAGES - 1) * SQUARE);
        await_sums(sums);
        spent = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    barrier();
    hand_over<ROWS, COLUMNS>(sums, results, staging);
}

#endif

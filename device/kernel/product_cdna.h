/* The `product` op on gfx942: eight waves in ping-pong.
 *
 * Each SIMD has two waves, one of each half of the workgroup. The second half runs one barrier
 * behind the first, so that while one wave multiplies, the other moves memory: it takes its
 * fragments of this step, stores its chunks of the next, and asks for those of the one after.
 *
 * A stage holds 32 of k, in bands of 16 lines that a wave reads with one instruction. */
#if defined(__GFX9__) && !defined(UOPD_PRODUCT_CDNA_H)
#define UOPD_PRODUCT_CDNA_H

enum {
    BAND = 16,                  /* lines */
    STEP = 32,                  /* of k */
    LINE_CHUNKS = STEP / CHUNK, /* in a stage */
    WAVES_ACROSS = 4,           /* a half of the workgroup spans the tile's columns */
    LINES_AT_ONCE = GPU_THREADS / LINE_CHUNKS,
};

VECTOR(chunk, u32, 4, 16);
VECTOR(chunk_half, u32, 2, 8);
VECTOR(quad, f32, 4, 16);

/* The hardware takes factors, and what is stored, from accumulator registers too. tinygrad's
 * emulator does not, so this keeps them in vector registers. */
template <class T> DEVICE T in_vector_registers(T value) {
    asm("" : "+v"(value));
    return value;
}

/* Unlike barrier(), it leaves loads from buffers in flight. */
DEVICE void swap_roles(void) {
    __builtin_amdgcn_sched_barrier(0);
    asm volatile("s_waitcnt lgkmcnt(0)\ns_barrier" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
}

/* Where a chunk lies in a stage. The xor spreads those stored together over the banks. */
DEVICE u32 cell_of(u32 line, u32 along_k) {
    return (line / BAND * LINE_CHUNKS + along_k) * BAND + (line % BAND ^ along_k * 2);
}

/* A thread's chunks of SIDE lines, on their way from a buffer to a stage. */
template <u32 SIDE, class M> struct cargo {
    static constexpr u32 COUNT = (SIDE + LINES_AT_ONCE - 1) / LINES_AT_ONCE;
    chunk chunks[COUNT];

    __device__ __attribute__((always_inline)) void fetch(M matrix, u32 k, u32 depth) {
        k += thread_index() % LINE_CHUNKS * CHUNK;
#pragma unroll
        for (u32 n = 0; n < COUNT; n++) {
            u32 i = matrix.first + (n * LINES_AT_ONCE + thread_index() / LINE_CHUNKS) % SIDE;
            const GLOBAL u16 *from = matrix.elements + i * M::LINE_STEP + k * M::K_STEP;
            u32 count = elements_inside((i32)(depth - k), (i32)(matrix.length - i));
            chunks[n] = 0;
            if (M::IN_CHUNKS && !M::ACROSS_K && count == CHUNK) {
                chunks[n] = *(const GLOBAL chunk *)from;
                continue;
            }
#pragma unroll
            for (u32 j = 0; j < CHUNK; j++)
                if (j < count) chunks[n][j / 2] |= (u32)from[j * M::K_STEP] << j % 2 * 16;
        }
    }

    __device__ __attribute__((always_inline)) void store(LOCAL chunk *stage) const {
#pragma unroll
        for (u32 n = 0; n < COUNT; n++) {
            u32 line = n * LINES_AT_ONCE + thread_index() / LINE_CHUNKS;
            if (line < SIDE) stage[cell_of(line, thread_index() % LINE_CHUNKS)] = chunks[n];
        }
    }
};

template <bool BF16> DEVICE void multiply_chunks(chunk a, chunk b, quad &sums) {
    VECTOR(halves, _Float16, 4, 8);
    VECTOR(shorts, i16, 4, 8);
#define FACTORS(type, part)                                                                        \
    __builtin_bit_cast(type, (chunk_half)a.part), __builtin_bit_cast(type, (chunk_half)b.part)
    if constexpr (BF16) {
        sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(FACTORS(shorts, lo), sums, 0, 0, 0);
        sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(FACTORS(shorts, hi), sums, 0, 0, 0);
    } else {
        sums = __builtin_amdgcn_mfma_f32_16x16x16f16(FACTORS(halves, lo), sums, 0, 0, 0);
        sums = __builtin_amdgcn_mfma_f32_16x16x16f16(FACTORS(halves, hi), sums, 0, 0, 0);
    }
}

/* Gives each thread its own results, a band from each half at a time. */
template <u32 DOWN, u32 ACROSS>
DEVICE void hand_over(quad (&sums)[DOWN][ACROSS], f32 *results, LOCAL f32 *cells) {
    constexpr u32 COLUMNS = ACROSS * WAVES_ACROSS * BAND, RUNS = 2 * BAND * COLUMNS / CHUNK;
    u32 wave = thread_index() / WAVE_THREADS, lane = thread_index() % WAVE_THREADS;
    LOCAL f32 *own = cells + (wave / WAVES_ACROSS * BAND + lane / BAND * 4) * COLUMNS +
                     wave % WAVES_ACROSS * BAND + lane % BAND;
#pragma unroll
    for (u32 i = 0; i < DOWN; i++) {
        barrier();
#pragma unroll
        for (u32 j = 0; j < ACROSS * 4; j++)
            own[j % 4 * COLUMNS + j / 4 * WAVES_ACROSS * BAND] =
                in_vector_registers<f32>(sums[i][j / 4][j % 4]);
        barrier();
#pragma unroll
        for (u32 j = 0; j < RUNS / GPU_THREADS * CHUNK; j++)
            *results++ = cells[(j / CHUNK * GPU_THREADS + thread_index()) * CHUNK + j % CHUNK];
    }
}

template <u32 ROWS, u32 COLUMNS, bool BF16, class A, class B>
DEVICE void product(f32 *results, LOCAL u8 *local, A a, B b, u32 depth) {
    constexpr u32 DOWN = ROWS / 2 / BAND, ACROSS = COLUMNS / WAVES_ACROSS / BAND;
    constexpr u32 A_CELLS = ROWS * LINE_CHUNKS, STAGE_CELLS = (ROWS + COLUMNS) * LINE_CHUNKS;
    static_assert(2 * STAGE_CELLS * sizeof(chunk) <= GPU_LOCAL_BYTES);
    LOCAL chunk *stages = (LOCAL chunk *)local;
    u32 wave = uniform(thread_index() / WAVE_THREADS), lane = thread_index() % WAVE_THREADS;
    u32 half = wave / WAVES_ACROSS, own_a = cell_of(half * BAND + lane % BAND, lane / BAND);
    u32 own_b = A_CELLS + cell_of(wave % WAVES_ACROSS * BAND + lane % BAND, lane / BAND);
    cargo<ROWS, A> of_a;
    cargo<COLUMNS, B> of_b;
    auto move_on = [&](u32 k)
        __attribute__((always_inline)) { /* stores step k, and asks for the next */
        LOCAL chunk *stage = stages + k / STEP % 2 * STAGE_CELLS;
        of_a.store(stage), of_b.store(stage + A_CELLS);
        of_a.fetch(a, k + STEP, depth), of_b.fetch(b, k + STEP, depth);
    };

    quad sums[DOWN][ACROSS] = {};
    barrier(); /* the last product's results have been read */
    of_a.fetch(a, 0, depth), of_b.fetch(b, 0, depth);
    move_on(0);
    swap_roles();
    if (half) swap_roles();
#pragma nounroll
    for (u32 k = 0; k < depth; k += STEP) {
        const LOCAL chunk *stage = stages + k / STEP % 2 * STAGE_CELLS;
        chunk left[DOWN], right[ACROSS];
#pragma unroll
        for (u32 i = 0; i < DOWN; i++) left[i] = stage[own_a + i * 2 * BAND * LINE_CHUNKS];
#pragma unroll
        for (u32 j = 0; j < ACROSS; j++)
            right[j] = stage[own_b + j * WAVES_ACROSS * BAND * LINE_CHUNKS];
        move_on(k + STEP);
        swap_roles();
        __builtin_amdgcn_s_setprio(1);
#pragma unroll
        for (u32 i = 0; i < DOWN * ACROSS; i++)
            multiply_chunks<BF16>(in_vector_registers(left[i / ACROSS]),
                                  in_vector_registers(right[i % ACROSS]),
                                  sums[i / ACROSS][i % ACROSS]);
        __builtin_amdgcn_s_setprio(0);
        swap_roles();
    }
    if (!half) swap_roles();
    hand_over(sums, results, (LOCAL f32 *)local);
}

#endif

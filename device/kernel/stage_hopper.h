/* Stages, copies and wgmmas on Hopper.
 *
 * The ops mean what they would if the block took them one by one. But its warpgroups drift apart,
 * so that one's arithmetic hides behind another's matmuls, and copies go on behind both:
 *
 * - A wave that comes to a copy is done with what the slot held, and counts itself. The last to do
 *   so starts the TMA copy. None waits for another.
 * - A wave that needs a slot waits at its mbarrier for the latest copy that it has passed.
 *
 * Every wave passes the same copies in the same order, so a wait is only ever for waves that are
 * further back, and the one furthest back can always go on. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum { MOST_SLOTS = 8, ALL_SLOTS = MAPS * MOST_SLOTS }; /* a stage takes one map */
enum { OUTSIDE = -(1 << 30) };                          /* a row that no matrix has */

/* These lie in local memory ahead of the stages' slots. */
struct alignas(SWIZZLE_BYTES) stage_controls {
    u8 drafts[MAPS][MAP_BYTES];
    u64 mbarriers[ALL_SLOTS];
    u32 arrivals[ALL_SLOTS]; /* of waves, at the slot's next copy */
    u64 maps[MAPS];
};
static_assert(SWIZZLE_BYTES + sizeof(stage_controls) <= STAGE_CONTROL_BYTES);

/* NVRTC gives a wgmma none of the registers that a LIGHT_CALL preserves, which leaves it 80. So a
 * program that may need more is called a second time, in a way that preserves few. */
#if __CUDACC_VER_MAJOR__ >= 13
#define ROOMY_CALL _Pragma("nv_abi preserve_n_data(4) preserve_n_control(2)")
#else
#define ROOMY_CALL
#endif
#define ROOMY_ENTRY(name)                                                                          \
    ROOMY_CALL EXPORT __noinline__ u32 name##_roomy(PROGRAM_PARAMETERS) {                          \
        return run_blocks(PROGRAM_ARGUMENTS);                                                      \
    }                                                                                              \
    LIGHT_CALL EXPORT u32 name(PROGRAM_PARAMETERS) {                                               \
        return name##_roomy(PROGRAM_ARGUMENTS);                                                    \
    }

#define WGMMA_START() ORDERED("wgmma.fence.sync.aligned;")
#define WGMMA_FINISH() ORDERED("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;")

/* Keeps the compiler from moving work on these registers in among the wgmmas that use them. */
template <u32 COUNT> DEVICE void pin(f32 *sums) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

/* A wgmma's A in registers, two elements to each if they have 16 bits. */
template <u32 COUNT> struct fragments {
    u32 words[COUNT];
    __device__ __forceinline__ fragments(const f32 *elements) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++)
            asm volatile("mov.b32 %0, %1;" : "=r"(words[i]) : "f"(elements[i]));
    }
    __device__ __forceinline__ fragments(const u16 *elements) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++)
            asm volatile("mov.b32 %0, {%1, %2};"
                         : "=r"(words[i])
                         : "h"(elements[2 * i]), "h"(elements[2 * i + 1]));
    }
};

/* WHOLE says that its chunks are contiguous and aligned. */
template <class T, u64 STRIDE, u64 K_STRIDE, bool WHOLE> struct matrix {
    typedef T element;
    static constexpr u64 LINE_STEP = STRIDE, K_STEP = K_STRIDE;
    static constexpr bool MAPPED = HAS_MAPS && WHOLE && STRIDE && K_STRIDE;
    const T *elements;
    u32 length, depth;
};

template <u32 NUMBER, u32 OFFSET, u32 ROWS, u32 COLUMNS, class M> struct stage : M {
    typedef typename M::element T;
    static constexpr u32 LINE = LINE_BYTES / sizeof(T), CHUNK = CHUNK_BYTES / sizeof(T);
    static constexpr u32 PANEL_BYTES = ROWS * LINE_BYTES, SLOT_BYTES = ROWS * COLUMNS * sizeof(T);
    static constexpr u32 FIRST_SLOT = NUMBER * MOST_SLOTS;

    __device__ static u32 offset_of(u32 slot) {
        return sizeof(stage_controls) + OFFSET + slot * SLOT_BYTES;
    }

    /* One thread asks TMA to fill a slot. A map cannot be empty, but a copy can miss it. */
    __device__ __forceinline__ void order(u32 start, u32 mbarrier, u32 slot, u32 shift, i32 row,
                                          i32 column) const {
        u64 map = local_at(stage_controls, start)->maps[NUMBER];
        mbarrier_expect(mbarrier, SLOT_BYTES);
#pragma unroll
        for (u32 panel = 0; panel < COLUMNS / LINE; panel++)
            ORDERED("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, {%2, %3, %4}], [%5];",
                    "r"(start + offset_of(slot) + panel * PANEL_BYTES), "l"(map),
                    "r"(column + panel * LINE), "r"(this->length && this->depth ? row : OUTSIDE),
                    "r"(shift / CHUNK), "r"(mbarrier));
    }

    /* If the matrix cannot have a tensor map, all threads fill the slot themselves, slowly. */
    __device__ __forceinline__ void gather(u32 start, u32 slot, u32 shift, i32 row,
                                           i32 column) const {
        barrier();
#pragma nounroll
        for (u32 cell = thread_index(); cell < ROWS * COLUMNS; cell += GPU_THREADS) {
            u32 line = cell / LINE % ROWS, i = row + line;
            u32 k = column + cell / LINE / ROWS * LINE + (cell % LINE ^ line % 8 * CHUNK);
            local_at(T, start + offset_of(slot))[cell] =
                i < this->length && k < this->depth
                    ? this->elements[shift + i * M::LINE_STEP + k * M::K_STEP]
                    : 0;
        }
        ORDERED("fence.proxy.async.shared::cta;");
        barrier();
    }
};

template <class S> struct tile_copy {
    S stage;
    u32 slot, shift;
    i32 row, column;
};
template <class S> DEVICE tile_copy<S> into(S stage, u32 slot, u32 shift, i32 row, i32 column) {
    return {stage, slot, shift, row, column};
}

/* A block's stages, as one thread sees them. */
struct staging {
    u32 start, wave;
    u32 phases = ~0U; /* by slot, its latest copy's; a new mbarrier has just been through phase 1 */

    __device__ stage_controls *controls(void) const {
        return local_at(stage_controls, start);
    }
    __device__ u32 mbarrier_of(u32 slot) const {
        return start + sizeof(stage_controls::drafts) + slot * sizeof(u64);
    }
    __device__ __forceinline__ void await(u32 slot) const {
        mbarrier_await(mbarrier_of(slot), phases >> slot & 1);
    }

    __device__ __forceinline__ staging(u8 *local)
        : start((u32)__cvta_generic_to_shared(local) + SWIZZLE_BYTES - 1 & -SWIZZLE_BYTES),
          wave(uniform(thread_index() / 32)) {
#pragma unroll
        for (u32 first = 0; first < ALL_SLOTS; first += WAVES)
            if (u32 slot = first + wave; is_elected())
                mbarrier_create(mbarrier_of(slot)), controls()->arrivals[slot] = 0;
        /* TMA sees no plain store without this. It is slow, and one wave's is enough. */
        if (wave == WAVES - 1) ORDERED("fence.proxy.async.global;");
    }

    /* One wave finds the stage's map. All clear the slots in the mask `blank`. */
    template <u32 NUMBER, u32 OFFSET, u32 ROWS, u32 COLUMNS, class M>
    __device__ __forceinline__ auto open(M matrix, u32 blank) const {
        static_assert(NUMBER < MAPS);
        stage<NUMBER, OFFSET, ROWS, COLUMNS, M> stage = {matrix};
        if (M::MAPPED && wave == NUMBER) {
            u64 address = __cvta_generic_to_global(matrix.elements);
            controls()->maps[NUMBER] = find_map<typename M::element, ROWS, M::LINE_STEP>(
                NUMBER, start + NUMBER * MAP_BYTES, address, max(matrix.length, 1U),
                max(matrix.depth, 1U));
        }
#pragma nounroll
        for (; blank; blank &= blank - 1) {
            uint4 *chunks = local_at(uint4, start + stage.offset_of(lowest_bit(blank)));
#pragma nounroll
            for (u32 first = wave * 32; first < stage.SLOT_BYTES / CHUNK_BYTES;
                 first += GPU_THREADS)
                chunks[first + thread_index() % 32] = {};
        }
        return stage;
    }

    __device__ __forceinline__ void settle(void) const {
        ORDERED("fence.proxy.async.shared::cta;");
        barrier();
    }

    /* Copies that follow one another, each into another slot, share the first one's count. */
    template <class S, class... Rest>
    __device__ __forceinline__ void copy(tile_copy<S> first, tile_copy<Rest>... rest) {
        if constexpr ((S::MAPPED && ... && Rest::MAPPED)) {
            pass(first), (pass(rest), ...);
            u32 *arrivals = &controls()->arrivals[S::FIRST_SLOT + first.slot];
            if (is_elected() && atomicInc(arrivals, WAVES - 1) == WAVES - 1)
                order(first), (order(rest), ...);
            __syncwarp();
        } else if constexpr (sizeof...(Rest)) {
            copy(first), copy(rest...);
        } else {
            first.stage.gather(start, first.slot, first.shift, first.row, first.column);
        }
    }
    template <class S> __device__ __forceinline__ void pass(tile_copy<S> copy) {
        await(S::FIRST_SLOT + copy.slot); /* or a wave could be counted twice for one copy */
        phases ^= 1U << S::FIRST_SLOT + copy.slot;
    }
    template <class S> __device__ __forceinline__ void order(tile_copy<S> copy) const {
        copy.stage.order(start, mbarrier_of(S::FIRST_SLOT + copy.slot), copy.slot, copy.shift,
                         copy.row, copy.column);
    }

    /* It need not wait if it has done so for another tile of the slot. */
    template <bool TRANSPOSED, bool WAITS, class S>
    __device__ __forceinline__ auto tile(S, u32 slot, u32 row, u32 column) const {
        if constexpr (S::MAPPED && WAITS) await(S::FIRST_SLOT + slot);
        return tile_address<TRANSPOSED, S::PANEL_BYTES>::at(
            start + S::offset_of(slot) + row * LINE_BYTES + column / S::LINE * S::PANEL_BYTES +
            column % S::LINE * sizeof(typename S::T));
    }

    /* No copy may land in the local memory of what runs next. */
    __device__ __forceinline__ void close(void) const {
        barrier();
#pragma unroll
        for (u32 first = 0; first < ALL_SLOTS; first += WAVES) {
            await(first + wave);
            __syncwarp();
            if (is_elected()) mbarrier_destroy(mbarrier_of(first + wave));
        }
    }
};

#endif

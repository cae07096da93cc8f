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

/* These lie in local memory ahead of the stages' slots. */
struct alignas(SWIZZLE_BYTES) stage_controls {
    u8 drafts[MAPS][MAP_BYTES];
    struct {
        u64 mbarrier;
        u32 arrivals; /* of waves, at the next copy */
    } slots[ALL_SLOTS];
};
static_assert(SWIZZLE_BYTES + sizeof(stage_controls) + (144 << 10) <= HOPPER_STAGING_BYTES);

#define WGMMA_START "wgmma.fence.sync.aligned;\n"
#define WGMMA_FINISH "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;"

/* Without this, NVRTC 13.0 never ends on a loop that carries all the results of one statement. */
template <u32 COUNT> DEVICE void part_sums(f32 *sums) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i]));
}

DEVICE u32 pair_at(const u16 *elements) {
    u32 pair;
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(elements[0]), "h"(elements[1]));
    return pair;
}

template <u32 NUMBER_, u32 OFFSET, u32 ROWS_, u32 COLUMNS_, class M> struct stage {
    static constexpr u32 NUMBER = NUMBER_, ROWS = ROWS_, COLUMNS = COLUMNS_;
    static constexpr u32 PANEL_BYTES = ROWS * LINE_BYTES, SLOT_BYTES = ROWS * COLUMNS * 2;
    static constexpr bool MAPPED = CAN_MAP<M>;
    M matrix;
    u32 depth, place; /* of its map */

    __device__ static u32 offset_of(u32 slot) {
        return sizeof(stage_controls) + OFFSET + slot * SLOT_BYTES;
    }
    __device__ bool is_empty(void) const { /* then it has no map, and its slots stay zeros */
        return !matrix.length || !depth;
    }

    /* One thread asks TMA to fill a slot. */
    __device__ __forceinline__ void order(u32 panels, u32 mbarrier, u32 shift, i32 row,
                                          i32 column) const {
        mbarrier_expect(mbarrier, SLOT_BYTES);
#pragma unroll
        for (u32 panel = 0; panel < COLUMNS / LINE; panel++)
            ORDERED("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, {%2, %3, %4}], [%5];",
                    "r"(panels + panel * PANEL_BYTES), "l"(map_address(NUMBER, place)),
                    "r"(column + panel * LINE), "r"(row), "r"(shift / CHUNK), "r"(mbarrier));
    }

    /* If the matrix cannot have a tensor map, all threads fill the slot themselves, slowly. */
    __device__ __forceinline__ void gather(u32 panels, u32 shift, i32 row, i32 column) const {
        barrier();
#pragma nounroll
        for (u32 cell = thread_index(); cell < ROWS * COLUMNS; cell += GPU_THREADS) {
            u32 line = cell / LINE % ROWS, i = row + line;
            u32 k = column + cell / LINE / ROWS * LINE + (cell % LINE ^ line % 8 * CHUNK);
            ((u16 *)__cvta_shared_to_generic(panels))[cell] =
                i < matrix.length && k < depth
                    ? matrix.elements[shift + i * M::LINE_STEP + k * M::K_STEP]
                    : 0;
        }
        ORDERED("fence.proxy.async.shared::cta;");
        barrier();
    }
};

/* A block's stages, as one thread sees them. */
struct staging {
    u32 start;
    u32 phases = ~0U; /* by slot, its latest copy's; a new mbarrier has just been through phase 1 */

    __device__ u32 mbarrier_of(u32 slot) const {
        return start + sizeof(stage_controls::drafts) + slot * sizeof(stage_controls::slots[0]);
    }
    __device__ u32 *arrivals_of(u32 slot) const {
        return &((stage_controls *)__cvta_shared_to_generic(start))->slots[slot].arrivals;
    }
    __device__ __forceinline__ void await(u32 slot) const {
        mbarrier_await(mbarrier_of(slot), phases >> slot & 1);
    }

    __device__ __forceinline__ staging(u8 *local) : start(aligned_for_panels(local)) {
        if (u32 slot = thread_index(); slot < ALL_SLOTS)
            mbarrier_create(mbarrier_of(slot), 1), *arrivals_of(slot) = 0;
        /* TMA sees no plain store without this. It is slow, and one thread's is enough. */
        if (thread_index() == GPU_THREADS - 1) ORDERED("fence.proxy.async.global;");
    }

    /* While one wave writes the stage's map, those that write none clear `fresh` slots. */
    template <u32 NUMBER, u32 OFFSET, u32 SLOTS, u32 ROWS, u32 COLUMNS, class M>
    __device__ __forceinline__ auto open(M matrix, u32 depth, bool fresh) const {
        static_assert(NUMBER < MAPS && SLOTS <= MOST_SLOTS);
        stage<NUMBER, OFFSET, ROWS, COLUMNS, M> stage = {
            matrix, depth, map_place(matrix.elements, matrix.length, depth, ROWS)};
        uint4 *chunks = (uint4 *)__cvta_shared_to_generic(start + stage.offset_of(0));
        if (u32 wave = uniform(thread_index() / 32); wave >= MAPS) {
            for (u32 i = thread_index() - MAPS * 32; fresh && i < SLOTS * ROWS * COLUMNS / CHUNK;
                 i += (WAVES - MAPS) * 32)
                chunks[i] = {};
        } else if constexpr (CAN_MAP<M>) {
            if (wave == NUMBER && !stage.is_empty())
                find_map<ROWS, M::LINE_STEP, true>(NUMBER, start + NUMBER * MAP_BYTES,
                                                   matrix.elements, matrix.length, depth);
        }
        return stage;
    }

    __device__ __forceinline__ void settle(void) const {
        ORDERED("fence.proxy.async.shared::cta;");
        barrier();
    }

    template <class S>
    __device__ __forceinline__ void copy(S stage, u32 slot, u32 shift, i32 row, i32 column) {
        u32 panels = start + S::offset_of(slot);
        slot += S::NUMBER * MOST_SLOTS;
        if constexpr (!S::MAPPED) {
            stage.gather(panels, shift, row, column);
        } else if (!stage.is_empty()) {
            await(slot); /* or a wave could be counted twice for one copy */
            phases ^= 1U << slot;
            __syncwarp();
            if (thread_index() % 32 == 0 && atomicInc(arrivals_of(slot), WAVES - 1) == WAVES - 1)
                stage.order(panels, mbarrier_of(slot), shift, row, column);
            __syncwarp();
        }
    }

    template <bool TRANSPOSED, class S>
    __device__ __forceinline__ auto tile(S, u32 slot, u32 row, u32 column) const {
        if constexpr (S::MAPPED) await(S::NUMBER * MOST_SLOTS + slot);
        return tile_address<TRANSPOSED, S::PANEL_BYTES>::at(
            start + S::offset_of(slot) + row * LINE_BYTES + column / LINE * S::PANEL_BYTES);
    }

    /* No copy may land in the local memory of what runs next. */
    __device__ __forceinline__ void close(void) const {
        barrier();
        if (u32 slot = thread_index(); slot < ALL_SLOTS)
            await(slot), mbarrier_destroy(mbarrier_of(slot));
    }
};

#endif

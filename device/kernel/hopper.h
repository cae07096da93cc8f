/* Hopper's means of moving tiles: mbarriers, and TMA (the tensor memory accelerator), which copies
 * tiles in the background. product_hopper.h and stage_hopper.h stand on these.
 *
 * A tile lies in local memory as panels of lines of 64 elements. A line's eight chunks are permuted
 * by its number, as the 128-byte swizzle of wgmma and of TMA has it. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum {
    WAVES = GPU_THREADS / 32,
    LINE = 64,
    LINE_BYTES = LINE * 2,
    SLICE = 16,                     /* of k, in one wgmma */
    SWIZZLE_BYTES = 8 * LINE_BYTES, /* the pattern's period, to which panels are aligned */
    MAP_BYTES = 128,
    MAPS = 4,       /* that a workgroup may use at once */
    KEPT_MAPS = 32, /* for each of those */
};

#define ORDERED(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

/* ---- Mbarriers, in local memory. Each opens once a phase, and phases alternate. ---- */

DEVICE void mbarrier_create(u32 mbarrier, u32 arrivals) {
    ORDERED("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(mbarrier), "r"(arrivals));
}
DEVICE void mbarrier_destroy(u32 mbarrier) {
    ORDERED("mbarrier.inval.shared::cta.b64 [%0];", "r"(mbarrier));
}
DEVICE void mbarrier_arrive(u32 mbarrier) { /* for a whole wave */
    __syncwarp();
    if (thread_index() % 32 == 0)
        ORDERED("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(mbarrier));
}
DEVICE void mbarrier_expect(u32 mbarrier, u32 bytes) { /* arrives once they have been copied */
    ORDERED("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(mbarrier), "r"(bytes));
}
DEVICE void mbarrier_await(u32 mbarrier, u32 phase) {
    ORDERED("{ .reg .pred open;\nagain: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;\n"
            "@!open bra again; }",
            "r"(mbarrier), "r"(phase));
}

/* ---- Tensor maps, which describe a matrix to TMA ---- */

/* Earlier compilers cannot write a tensor map, or count its strides in other units. */
constexpr bool HAS_MAPS = (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205);
template <class M> constexpr bool CAN_MAP = (HAS_MAPS && M::IN_CHUNKS && M::LINE_STEP && M::K_STEP);

/* Writing a map takes microseconds, and a batch needs the same ones in every run. So each workgroup
 * keeps some, by a hash of what they were made from. The programs of a generation share them. */
struct map_key {
    u64 elements, extents, shape;
    u64 launch; /* the latest in which the workgroup acquired the map */
};
alignas(MAP_BYTES) inline __device__ u8 maps[MAX_PLACES][MAPS][KEPT_MAPS][MAP_BYTES];
inline __device__ map_key map_keys[MAX_PLACES][MAPS][KEPT_MAPS];

DEVICE u32 map_place(const u16 *elements, u32 rows, u32 columns, u32 shape) {
    return ((u32)((u64)elements >> 4) + rows * 0x1003 + columns * 0x35 + shape) * 0x9e3779b1U >> 27;
}
static_assert(KEPT_MAPS == 1 << (32 - 27));

DEVICE u64 map_address(u32 which, u32 place) {
    return (u64)maps[workgroup_index()][which][place];
}

/* Writes a map by way of `draft` in local memory. A whole wave calls this. TMA then copies
 * ROWS lines at a time, with zeros for what is outside the matrix. If it SHIFTS, a third coordinate
 * moves the whole matrix on by so many chunks, so that one map serves every head or expert. */
template <u32 ROWS, u64 STRIDE, bool SHIFTS>
DEVICE void write_map(u64 map, u32 draft, const u16 *elements, u32 rows, u32 columns) {
    ((u32 *)__cvta_shared_to_generic(draft))[thread_index() % 32] = 0;
    __syncwarp();
#define SET(field, bits, value, ...)                                                               \
    ORDERED("tensormap.replace.tile." field ".shared::cta.b1024.b" bits " [%0], " value ";",       \
            "r"(draft), ##__VA_ARGS__)
    if (thread_index() % 32 == 0) {
        SET("global_address", "64", "%1", "l"(__cvta_generic_to_global(elements)));
        SET("rank", "32", "%1", "n"(1 + SHIFTS)); /* less one */
        SET("box_dim", "32", "0, %1", "r"((u32)LINE));
        SET("box_dim", "32", "1, %1", "r"(ROWS));
        SET("global_dim", "32", "0, %1", "r"(columns));
        SET("global_dim", "32", "1, %1", "r"(rows));
        SET("global_stride", "64", "0, %1", "l"(2 * STRIDE));
        SET("element_stride", "32", "0, 1");
        SET("element_stride", "32", "1, 1");
        if constexpr (SHIFTS) {
            SET("box_dim", "32", "2, 1");
            SET("global_dim", "32", "2, %1", "r"((1U << 31) / CHUNK));
            SET("global_stride", "64", "1, %1", "l"(2UL * CHUNK));
            SET("element_stride", "32", "2, 1");
        }
        SET("elemtype", "32", "1");          /* u16 */
        SET("interleave_layout", "32", "0"); /* none */
        SET("swizzle_mode", "32", "3");      /* 128 bytes */
        SET("fill_mode", "32", "0");         /* zeros */
    }
    __syncwarp();
    ORDERED("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            " [%0], [%1], 128;",
            "l"(map), "r"(draft));
}

/* A thread block must acquire a map before it uses it, even one that an earlier launch wrote: the
 * order of launches does not cover tensor maps. Once is enough, until the map is written again. */
DEVICE void acquire_map(u64 map) {
    ORDERED("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
            "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;",
            "l"(map));
}

DEVICE u64 launch_number(void) {
    u64 number;
    asm("mov.u64 %0, %%gridid;" : "=l"(number));
    return number;
}

/* Returns the address of a matrix's map, acquired. It writes the map unless it has been kept. */
template <u32 ROWS, u64 STRIDE, bool SHIFTS>
DEVICE u64 find_map(u32 which, u32 draft, const u16 *elements, u32 rows, u32 columns) {
    u32 place = map_place(elements, rows, columns, ROWS);
    static_assert(2 * ROWS < 1 << 16 && STRIDE < 1UL << 48);
    map_key key = {(u64)elements, (u64)rows << 32 | columns, STRIDE << 16 | ROWS << 1 | SHIFTS,
                   launch_number()};
    map_key *at = &map_keys[workgroup_index()][which][place], kept = *at;
    u64 changes =
        (kept.elements ^ key.elements) | (kept.extents ^ key.extents) | (kept.shape ^ key.shape);
    if (__any_sync(~0U, (changes | (kept.launch ^ key.launch)) != 0)) {
        u64 map = map_address(which, place);
        if (__any_sync(~0U, changes != 0))
            write_map<ROWS, STRIDE, SHIFTS>(map, draft, elements, rows, columns);
        acquire_map(map);
        *at = key;
    }
    return map_address(which, place);
}

/* ---- Operands of wgmma ---- */

/* Where a tile lies, in units of 16 bytes. A descriptor's low word has the address and the distance
 * between panels, and its high word the distance between eight lines, and the swizzle. */
template <bool TRANSPOSED, u32 PANEL_BYTES> struct tile_address {
    u32 low;
    __device__ static tile_address at(u32 address) {
        return {(address / 16 & 0x3fff) + (PANEL_BYTES / 16 << 16)};
    }
    __device__ tile_address past(u32 bytes) const {
        return {low + bytes / 16};
    }
    __device__ tile_address from_slice(u32 slice) const {
        u32 k = slice * SLICE;
        return past(TRANSPOSED ? k * LINE_BYTES : k / LINE * PANEL_BYTES + k % LINE * 2);
    }
    __device__ u64 descriptor(u32 slice) const {
        return (u64)(SWIZZLE_BYTES / 16 | 1U << 30) << 32 | from_slice(slice).low;
    }
};

DEVICE u32 aligned_for_panels(u8 *local) {
    return ((u32)__cvta_generic_to_shared(local) + SWIZZLE_BYTES - 1) & -SWIZZLE_BYTES;
}

#endif

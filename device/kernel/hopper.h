/* Hopper's means of moving tiles: mbarriers, and TMA (the tensor memory accelerator), which copies
 * tiles in the background. stage_hopper.h stands on these.
 *
 * A tile lies in local memory as panels of lines of 128 bytes. A line's eight chunks are permuted
 * by its number, as the 128-byte swizzle of wgmma and of TMA has it.
 *
 * Every branch here is taken by a whole wave, or by the thread that it elects. Once NVRTC cannot
 * prove that a wave stays together, it keeps nothing in uniform registers for the rest of the
 * program, and each step of a matmul takes several times the instructions. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum {
    WAVES = GPU_THREADS / 32,
    CHUNK_BYTES = 16,
    LINE_BYTES = 128,
    SLICE_BYTES = 32,               /* along k, in one wgmma */
    SWIZZLE_BYTES = 8 * LINE_BYTES, /* the pattern's period, to which panels are aligned */
    MAP_BYTES = 128,
    MAPS = 4,              /* that a workgroup may use at once */
    MAP_SETS = 4,          /* that it keeps for each of those */
    SET_MAPS = 32,         /* one for each thread of a wave to look at */
    MOST_WORKGROUPS = 144, /* a Hopper has no more multiprocessors */
};

#define ORDERED(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

DEVICE flag is_elected(void) { /* one thread of the wave */
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

/* ---- Mbarriers, in local memory. Each opens once a phase, and phases alternate. ---- */

DEVICE void mbarrier_create(u32 mbarrier) {
    ORDERED("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(mbarrier));
}
DEVICE void mbarrier_destroy(u32 mbarrier) {
    ORDERED("mbarrier.inval.shared::cta.b64 [%0];", "r"(mbarrier));
}
DEVICE void mbarrier_expect(u32 mbarrier, u32 bytes) { /* opens once they have been copied */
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

/* Writing a map takes microseconds, and a batch needs the same ones in every run. So each workgroup
 * keeps some, with what they were made from. The programs of a generation share them. */
struct alignas(16) map_key {
    u64 elements, extents, shape;
    u64 launch; /* the latest in which the workgroup acquired the map */
};
alignas(MAP_BYTES) inline __device__ u8 maps[MOST_WORKGROUPS][MAPS][MAP_SETS * SET_MAPS][MAP_BYTES];
inline __device__ map_key map_keys[MOST_WORKGROUPS][MAPS][MAP_SETS * SET_MAPS];

/* Writes a map by way of `draft` in local memory. TMA then copies ROWS lines at a time, with zeros
 * for what is outside the matrix. A third coordinate moves the whole matrix on by so many chunks,
 * so that one map serves every head or expert. */
template <class T, u32 ROWS, u64 STRIDE>
DEVICE void write_map(u64 map, u32 draft, u64 elements, u32 rows, u32 columns) {
    local_at(u32, draft)[thread_index() % 32] = 0;
    __syncwarp();
#define SET(field, bits, value, ...)                                                               \
    ORDERED("tensormap.replace.tile." field ".shared::cta.b1024.b" bits " [%0], " value ";",       \
            "r"(draft), ##__VA_ARGS__)
    if (is_elected()) {
        SET("global_address", "64", "%1", "l"(elements));
        SET("rank", "32", "2"); /* less one */
        SET("box_dim", "32", "0, %1", "r"((u32)(LINE_BYTES / sizeof(T))));
        SET("box_dim", "32", "1, %1", "r"(ROWS));
        SET("box_dim", "32", "2, 1");
        SET("global_dim", "32", "0, %1", "r"(columns));
        SET("global_dim", "32", "1, %1", "r"(rows));
        SET("global_dim", "32", "2, %1", "r"((u32)((1UL << 31) * sizeof(T) / CHUNK_BYTES)));
        SET("global_stride", "64", "0, %1", "l"(STRIDE * sizeof(T)));
        SET("global_stride", "64", "1, %1", "l"((u64)CHUNK_BYTES));
        SET("element_stride", "32", "0, 1");
        SET("element_stride", "32", "1, 1");
        SET("element_stride", "32", "2, 1");
        SET("elemtype", "32", "%1", "n"((u32)sizeof(T) / 2)); /* u16 or u32 */
        SET("interleave_layout", "32", "0");                  /* none */
        SET("swizzle_mode", "32", "3");                       /* 128 bytes */
        SET("fill_mode", "32", "0");                          /* zeros */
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

/* Returns the address of a matrix's map, acquired. Unless the map has been kept, it is written in
 * a free place, or else in any. A whole wave calls this. */
template <class T, u32 ROWS, u64 STRIDE>
DEVICE u64 find_map(u32 which, u32 draft, u64 elements, u32 rows, u32 columns) {
    static_assert(ROWS < 1 << 12 && STRIDE < 1UL << 48);
    map_key key = {elements, (u64)rows << 32 | columns, STRIDE << 16 | ROWS << 4 | sizeof(T),
                   launch_number()};
    u32 set = (u32)(elements >> 4) * 0x9e3779b1U / (~0U / MAP_SETS + 1) * SET_MAPS;
    map_key *keys = map_keys[workgroup_index()][which] + set,
            kept = keys[thread_index() % SET_MAPS];
    flag same =
        kept.elements == key.elements & kept.extents == key.extents & kept.shape == key.shape;
    u32 found = __ballot_sync(~0U, same), free = __ballot_sync(~0U, !kept.shape);
    u32 place = lowest_bit(found ? found : free ? free : 1U << uniform(clock()) / 8 % SET_MAPS);
    u64 map = (u64)maps[workgroup_index()][which][set + place];
    if (!__any_sync(~0U, same & kept.launch == key.launch)) {
        if (!found) write_map<T, ROWS, STRIDE>(map, draft, elements, rows, columns);
        acquire_map(map);
        keys[place] = key;
    }
    return map;
}

/* ---- Operands of wgmma ---- */

/* Where a tile lies, in chunks. A descriptor's low word has the address and the distance between
 * panels, and its high word the distance between eight lines, and the swizzle. */
template <bool TRANSPOSED, u32 PANEL_BYTES> struct tile_address {
    u32 low;
    __device__ static tile_address at(u32 address) {
        return {(address / CHUNK_BYTES & 0x3fff) + (PANEL_BYTES / CHUNK_BYTES << 16)};
    }
    __device__ u64 descriptor(u32 slice) const {
        u32 along = slice * SLICE_BYTES;
        u32 bytes = TRANSPOSED ? along / sizeof(u16) * LINE_BYTES
                               : along / LINE_BYTES * PANEL_BYTES + along % LINE_BYTES;
        return (u64)(SWIZZLE_BYTES / CHUNK_BYTES | 1U << 30) << 32 | low + bytes / CHUNK_BYTES;
    }
};

#endif

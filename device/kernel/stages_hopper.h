/* How a product's operands reach local memory on Hopper.
 *
 * A stage is made of squares of 64 lines of 64 elements. A line runs along k, or along m or n if
 * the buffer does. Its eight chunks are permuted by the line's number, as the 128-byte swizzle of
 * wgmma and of the tensor copy engine has it. What lies outside a matrix becomes zero. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NATIVE)

enum {
    SQUARE = 64,
    LINE_BYTES = SQUARE * 2,
    SQUARE_BYTES = SQUARE * LINE_BYTES,
    SWIZZLE_BYTES = 8 * LINE_BYTES, /* the pattern's period, to which squares are aligned */
    MAP_BYTES = 128,
};

#define ORDERED(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

/* ---- Latches: mbarriers in local memory. Each opens once a phase, and phases alternate. ---- */

DEVICE void latch_create(u32 latch, u32 arrivals) {
    ORDERED("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(latch), "r"(arrivals));
}
DEVICE void latch_destroy(u32 latch) {
    ORDERED("mbarrier.inval.shared::cta.b64 [%0];", "r"(latch));
}
DEVICE void latch_arrive(u32 latch) { /* for a whole wave */
    __syncwarp();
    if (thread_index() % 32 == 0) ORDERED("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(latch));
}
DEVICE void latch_await(u32 latch, u32 phase) {
    ORDERED("{ .reg .pred open;\nagain: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;\n"
            "@!open bra again; }",
            "r"(latch), "r"(phase));
}

/* ---- By the copy engine, which one thread of a wave sets going ---- */

/* Earlier compilers cannot write a tensor map, or count its strides in other units. */
constexpr bool HAS_MAPS = (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205);
template <class M> constexpr bool CAN_MAP = (HAS_MAPS && M::IN_CHUNKS && M::LINE_STEP && M::K_STEP);

/* Those of A and B, for each workgroup. The programs of a generation share them. */
alignas(MAP_BYTES) inline __device__ u8 maps[MAX_PLACES][2][MAP_BYTES];

/* Describes a matrix to the engine, by way of `draft` in local memory. A whole wave calls this. */
template <u32 SIDE, class M> DEVICE u64 map_matrix(M matrix, u32 depth, u32 which, u32 draft) {
    u64 map = (u64)maps[workgroup_index()][which];
    ((u32 *)__cvta_shared_to_generic(draft))[thread_index() % 32] = 0;
    __syncwarp();
#define SET(field, bits, value, ...)                                                               \
    ORDERED("tensormap.replace.tile." field ".shared::cta.b1024.b" bits " [%0], " value ";",       \
            "r"(draft), ##__VA_ARGS__)
    if (thread_index() % 32 == 0) {
        SET("global_address", "64", "%1", "l"(__cvta_generic_to_global(matrix.elements)));
        SET("rank", "32", "1"); /* less one */
        SET("box_dim", "32", "0, %1", "r"((u32)SQUARE));
        SET("box_dim", "32", "1, %1", "r"(M::ACROSS_K ? (u32)SQUARE : SIDE));
        SET("global_dim", "32", "0, %1", "r"(M::ACROSS_K ? matrix.length : depth));
        SET("global_dim", "32", "1, %1", "r"(M::ACROSS_K ? depth : matrix.length));
        SET("global_stride", "64", "0, %1", "l"(2 * (M::ACROSS_K ? M::K_STEP : M::LINE_STEP)));
        SET("element_stride", "32", "0, 1");
        SET("element_stride", "32", "1, 1");
        SET("elemtype", "32", "1");          /* u16 */
        SET("interleave_layout", "32", "0"); /* none */
        SET("swizzle_mode", "32", "3");      /* 128 bytes */
        SET("fill_mode", "32", "0");         /* zeros */
    }
    __syncwarp();
    ORDERED("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            " [%0], [%1], 128;\nfence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
            "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;",
            "l"(map), "r"(draft));
    return map;
}

/* Asks for SIDE by 64 elements from `k` on. The wave has arrived at `full` once they have. */
template <u32 SIDE, class M>
DEVICE void order_squares(u32 squares, M matrix, u64 map, u32 k, u32 full) {
    if (thread_index() % 32 == 0) {
        ORDERED("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(full),
                "n"(SIDE * LINE_BYTES));
#pragma unroll
        for (u32 at = 0; at < SIDE; at += M::ACROSS_K ? SQUARE : SIDE)
            ORDERED("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, {%2, %3}], [%4];",
                    "r"(squares + at * LINE_BYTES), "l"(map),
                    "r"(M::ACROSS_K ? matrix.first + at : k), "r"(M::ACROSS_K ? k : matrix.first),
                    "r"(full));
    }
    __syncwarp();
}

/* ---- Or by every thread, a chunk of each square, until `finish_copies` ---- */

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

DEVICE void finish_copies(u32 full) {
    ORDERED("cp.async.wait_all;\nfence.proxy.async.shared::cta;");
    latch_arrive(full);
}

#endif

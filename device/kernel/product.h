/* What the schedules of the `product` op share. Generated source calls
 *
 *     product<ROWS, COLUMNS, BF16>(results, local, a, b, depth)
 *
 * with the whole workgroup. A target that defines it has the use of all local memory. */
#ifndef UOPD_PRODUCT_H
#define UOPD_PRODUCT_H

enum { CHUNK = 8 }; /* elements that move together; as many neighbouring results go to a thread */

/* The lines of a matrix from `first` on. WHOLE says that its chunks are contiguous and aligned. */
template <u64 STRIDE, u64 K_STRIDE, bool WHOLE> struct matrix {
    static constexpr u64 LINE_STEP = STRIDE, K_STEP = K_STRIDE;
    static constexpr bool ACROSS_K = STRIDE == 1 && K_STRIDE != 1, IN_CHUNKS = WHOLE;
    const GLOBAL u16 *elements;
    u32 length, first;
};

/* How much of a chunk is inside a matrix that has `left` elements from there on, and `lines`. */
DEVICE u32 elements_inside(i32 left, i32 lines) {
    return lines <= 0 || left <= 0 ? 0 : left < CHUNK ? (u32)left : CHUNK;
}

#endif

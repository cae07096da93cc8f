/* The tables that define a program's vocabulary: dtypes, ops and matrix layouts.
 *
 * A row's position is its number on the wire, and its name is what batch files store, so rows are
 * only ever appended. Device code includes this file too, so it includes nothing itself. */
#ifndef UOPD_OPS_H
#define UOPD_OPS_H

enum dtype_kind { KIND_VOID, KIND_BOOL, KIND_SIGNED, KIND_UNSIGNED, KIND_FLOAT };

/* X(NAME, name, bytes, kind) */
#define DTYPES(X)                                                                                  \
    X(VOID, void, 0, KIND_VOID)                                                                    \
    X(BOOL, bool, 1, KIND_BOOL)                                                                    \
    X(I8, i8, 1, KIND_SIGNED)                                                                      \
    X(U8, u8, 1, KIND_UNSIGNED)                                                                    \
    X(I16, i16, 2, KIND_SIGNED)                                                                    \
    X(U16, u16, 2, KIND_UNSIGNED)                                                                  \
    X(I32, i32, 4, KIND_SIGNED)                                                                    \
    X(U32, u32, 4, KIND_UNSIGNED)                                                                  \
    X(I64, i64, 8, KIND_SIGNED)                                                                    \
    X(U64, u64, 8, KIND_UNSIGNED)                                                                  \
    X(F16, f16, 2, KIND_FLOAT)                                                                     \
    X(BF16, bf16, 2, KIND_FLOAT)                                                                   \
    X(F32, f32, 4, KIND_FLOAT)                                                                     \
    X(F64, f64, 8, KIND_FLOAT)                                                                     \
    X(E4M3, e4m3, 1, KIND_FLOAT)                                                                   \
    X(E5M2, e5m2, 1, KIND_FLOAT)                                                                   \
    X(E4M3FNUZ, e4m3fnuz, 1, KIND_FLOAT)                                                           \
    X(E5M2FNUZ, e5m2fnuz, 1, KIND_FLOAT)

/* How an op's types are checked. From FORM_NUMBER on, ops are arithmetic on single values. */
enum op_form {
    FORM_MEMORY,  /* declares memory */
    FORM_OWN,     /* has a rule of its own */
    FORM_NUMBER,  /* sources and result share any dtype */
    FORM_FLOAT,   /* ... a float dtype */
    FORM_BITS,    /* ... an integer dtype, or bool */
    FORM_SHIFT,   /* an integer, and a count of any integer dtype */
    FORM_COMPARE, /* two of a dtype give a bool */
    FORM_SELECT,  /* a bool chooses between two of a dtype */
    FORM_CONVERT, /* one dtype to another */
};

/* X(NAME, name, form, fewest sources, most sources, immediates)
 * The comments give the text form's operands: %sources first, then immediates. */
#define OPS(X)                                                                                     \
    X(BUFFER, buffer, FORM_MEMORY, 0, 0, 1)   /* elements; the call's next view */                 \
    X(LOCAL, local, FORM_MEMORY, 0, 0, 1)     /* elements; shared by a block */                    \
    X(PRIVATE, private, FORM_MEMORY, 0, 0, 1) /* elements; one thread's */                         \
    X(SCALAR, scalar, FORM_OWN, 0, 0, 2)      /* least, most; the call's next scalar */            \
    X(CONST, const, FORM_OWN, 0, 0, 1)        /* value */                                          \
    X(BLOCK, block, FORM_OWN, 1, 1, 1)        /* %extent, axis; this block's index */              \
    X(THREAD, thread, FORM_OWN, 0, 0, 2)      /* axis, extent; this thread's index */              \
    X(RANGE, range, FORM_OWN, 1, 1, 0)        /* %count; opens a counted loop */                   \
    X(LOOP, loop, FORM_OWN, 0, 0, 0)          /* opens a loop that runs at least once */           \
    X(END, end, FORM_OWN, 1, 2, 0)            /* %range, or %loop %again */                        \
    X(LOAD, load, FORM_OWN, 2, 4, 1)          /* %memory %index [%gate %otherwise], offset */      \
    X(STORE, store, FORM_OWN, 3, 4, 1)        /* %memory %index %value [%gate], offset */          \
    X(BARRIER, barrier, FORM_OWN, 0, 0, 0)    /* all of a block's threads meet */                  \
    X(STACK, stack, FORM_OWN, 2, 32, 0)       /* %lane...; builds a vector */                      \
    X(LANE, lane, FORM_OWN, 1, 1, 1)          /* %vector, lane */                                  \
    X(SHUFFLE, shuffle, FORM_OWN, 1, 1, 1)    /* %value, mask; thread ^ mask's value, mask < 32 */ \
    X(WMMA, wmma, FORM_OWN, 3, 3, 1)          /* %a %b %c, layout; a wave's a @ b + c */           \
    X(CAST, cast, FORM_CONVERT, 1, 1, 0)                                                           \
    X(BITCAST, bitcast, FORM_CONVERT, 1, 1, 0)                                                     \
    X(WHERE, where, FORM_SELECT, 3, 3, 0)                                                          \
    X(LT, lt, FORM_COMPARE, 2, 2, 0)                                                               \
    X(EQ, eq, FORM_COMPARE, 2, 2, 0)                                                               \
    X(NE, ne, FORM_COMPARE, 2, 2, 0)                                                               \
    X(NEG, neg, FORM_NUMBER, 1, 1, 0)                                                              \
    X(ADD, add, FORM_NUMBER, 2, 2, 0)                                                              \
    X(SUB, sub, FORM_NUMBER, 2, 2, 0)                                                              \
    X(MUL, mul, FORM_NUMBER, 2, 2, 0)                                                              \
    X(DIV, div, FORM_NUMBER, 2, 2, 0) /* integers round toward zero */                             \
    X(MOD, mod, FORM_BITS, 2, 2, 0)   /* takes the dividend's sign */                              \
    X(AND, and, FORM_BITS, 2, 2, 0)                                                                \
    X(OR, or, FORM_BITS, 2, 2, 0)                                                                  \
    X(XOR, xor, FORM_BITS, 2, 2, 0)                                                                \
    X(SHL, shl, FORM_SHIFT, 2, 2, 0)                                                               \
    X(SHR, shr, FORM_SHIFT, 2, 2, 0)                                                               \
    X(FMA, fma, FORM_FLOAT, 3, 3, 0) /* the only fused multiply-add */                             \
    X(RECIP, recip, FORM_FLOAT, 1, 1, 0)                                                           \
    X(SQRT, sqrt, FORM_FLOAT, 1, 1, 0)                                                             \
    X(EXP2, exp2, FORM_FLOAT, 1, 1, 0)                                                             \
    X(LOG2, log2, FORM_FLOAT, 1, 1, 0)                                                             \
    X(SIN, sin, FORM_FLOAT, 1, 1, 0)                                                               \
    X(TRUNC, trunc, FORM_FLOAT, 1, 1, 0)                                                           \
    X(MATRIX, matrix, FORM_OWN, 4, 4, 2)   /* %buffer %start %length %depth, stride, k stride */   \
    X(PRODUCT, product, FORM_OWN, 5, 5, 2) /* %sums %a %b %row %column, rows, columns */           \
    X(MAX, max, FORM_NUMBER, 2, 2, 0)      /* passes over a NaN */                                 \
    X(EXP2_FTZ, exp2_ftz, FORM_FLOAT, 1, 1, 0) /* 0 below -126 */                                  \
    X(BROADCAST, broadcast, FORM_OWN, 1, 1, 0) /* %value; that of the block's first thread */      \
    X(STAGE, stage, FORM_OWN, 2, 2, 2)         /* %matrix %slots, rows, columns */                 \
    X(COPY, copy, FORM_OWN, 5, 6, 0)           /* %stage %slot %shift %row %column [%gate] */      \
    X(TILE, tile, FORM_OWN, 4, 4, 1)           /* %stage %slot %row %column, transposed */         \
    X(WGMMA, wgmma, FORM_OWN, 3, 3, 2)         /* %sums %a %b, depth, adds */

/* How a wave holds the matrices of a wmma: A is m by k, B is k by n and C is m by n.
 *
 * Number an element by its thread in the wave (low bits) and its lane in the vector (high bits).
 * Each map says, from the lowest bit of that number, which bit of m, n or k it is; "--" marks a
 * bit along which the value repeats.
 *
 * X(NAME, name, threads, lanes of A, of B, of C, map of A, of B, of C) */
#define NV_C "n1n2m0m1m2n0m3"
#define LAYOUTS(X)                                                                                 \
    X(NV_K16, nv_k16, 32, 8, 4, 4, "k1k2m0m1m2k0m3k3", "k1k2n0n1n2k0k3", NV_C)                     \
    X(NV_K8, nv_k8, 32, 4, 2, 4, "k1k2m0m1m2k0m3", "k1k2n0n1n2k0", NV_C)                           \
    X(NV_TF32, nv_tf32, 32, 4, 2, 4, "k0k1m0m1m2m3k2", "k0k1n0n1n2k2", NV_C)                       \
    X(NV_K32, nv_k32, 32, 16, 8, 4, "k2k3m0m1m2k0k1m3k4", "k2k3n0n1n2k0k1k4", NV_C)                \
    X(RDNA3, rdna3, 32, 16, 16, 8, "m0m1m2m3--k0k1k2k3", "n0n1n2n3--k0k1k2k3", "n0n1n2n3m0m1m2m3") \
    X(RDNA4, rdna4, 32, 8, 8, 8, "m0m1m2m3k2k0k1k3", "n0n1n2n3k2k0k1k3", "n0n1n2n3m3m0m1m2")       \
    X(CDNA_K16, cdna_k16, 64, 4, 4, 4, "m0m1m2m3k2k3k0k1", "n0n1n2n3k2k3k0k1", "n0n1n2n3m2m3m0m1") \
    X(CDNA_K32, cdna_k32, 64, 8, 8, 4, "m0m1m2m3k3k4k0k1k2", "n0n1n2n3k3k4k0k1k2",                 \
      "n0n1n2n3m2m3m0m1")

#define DTYPE_CODE(NAME, ...) DTYPE_##NAME,
#define OP_CODE(NAME, ...) OP_##NAME,
#define LAYOUT_CODE(NAME, ...) LAYOUT_##NAME,
enum dtype { DTYPES(DTYPE_CODE) DTYPE_COUNT };
enum op { OPS(OP_CODE) OP_COUNT };
enum layout { LAYOUTS(LAYOUT_CODE) LAYOUT_COUNT };

#endif

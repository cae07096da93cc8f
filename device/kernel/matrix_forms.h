/* Which matrix instructions each GPU has. Its target header defines wmma_LAYOUT_IN_OUT for each;
 * any other wmma is emulated through local memory.
 *
 * X(layout, dtype of A and B, dtype of C) */
#ifndef UOPD_MATRIX_FORMS_H
#define UOPD_MATRIX_FORMS_H

#define FORMS_NONE(X)
#define FORMS_SM75(X) X(NV_K8, F16, F32) X(NV_K8, F16, F16)
#define FORMS_SM80(X)                                                                              \
    FORMS_SM75(X)                                                                                  \
    X(NV_K16, F16, F32) X(NV_K16, F16, F16) X(NV_K16, BF16, F32) X(NV_TF32, F32, F32)
#define FORMS_SM89(X) FORMS_SM80(X) X(NV_K32, E4M3, F32) X(NV_K32, E5M2, F32)

#define FORMS_RDNA3(X) X(RDNA3, F16, F32) X(RDNA3, BF16, F32)
#define FORMS_RDNA4(X) X(RDNA4, F16, F32) X(RDNA4, BF16, F32)
#define FORMS_CDNA3(X) X(CDNA_K16, F16, F32) X(CDNA_K16, BF16, F32)

#endif

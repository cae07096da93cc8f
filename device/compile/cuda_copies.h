/* The copies of NVRTC and nvJitLink that a machine has: in toolkits, in pip's wheels, in conda's
 * environments and on the library path. $UOPD_CUDA_LIBRARIES lists the only folders to look in. */
#ifndef UOPD_CUDA_COPIES_H
#define UOPD_CUDA_COPIES_H

#include <limits.h>

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

enum cuda_library { CUDA_NVRTC, CUDA_LINKER };
enum { MAX_CUDA_COPIES = 64, MAX_CUDA_CARDS = 128 };

struct cuda_copy {
    enum cuda_library library;
    char path[PATH_MAX];
    bool named;                /* it lies in $CUDA_PATH */
    int version;               /* as the driver gives its own: 12040 for 12.4 */
    int cards[MAX_CUDA_CARDS]; /* that NVRTC compiles for: 90 for sm_90 */
    struct error refusal;      /* why it is not to be used, unless the status is UOPD_OK */
};

struct cuda_copies {
    size_t count;
    struct cuda_copy each[MAX_CUDA_COPIES]; /* in the order of the search */
};

/* NULL if memory runs out. Each copy is opened in a process of its own, so that none is left
 * loaded beside the one that is used, and a damaged one harms nothing. */
struct cuda_copies *cuda_copies_find(void);
void cuda_copies_free(struct cuda_copies *copies);

#endif

/* A string of bytes, read as a series of choices. A fuzzer's input and a seed's random bytes then
 * drive the same generators. Once the bytes run out, every choice is 0. */
#ifndef UOPD_TESTS_CHOICES_H
#define UOPD_TESTS_CHOICES_H

#include <stdio.h>
#include <stdlib.h>

#include "protocol/base/bytes.h"

/* A number below `count`. */
static inline uint32_t choose(struct cursor *choices, uint32_t count) {
    uint32_t bits = 0;
    (void)cursor_read(choices, &bits, count <= 1 << 8 ? 1 : count <= 1 << 16 ? 2 : 4);
    return bits % count;
}

static inline bool one_in(struct cursor *choices, uint32_t count) {
    return choose(choices, count) == count - 1;
}

#define CHOOSE_FROM(choices, ...)                                                                  \
    ((const int64_t[]){__VA_ARGS__})[choose(choices, COUNT_OF(((const int64_t[]){__VA_ARGS__})))]

/* Small, or next to a power of two, or anything. */
static inline int64_t choose_number(struct cursor *choices) {
    uint64_t bits = 0;
    switch (choose(choices, 8)) {
    case 4: return -(int64_t)choose(choices, 10);
    case 5: bits = 1UL << choose(choices, 64); break;
    case 6: bits = ~0UL << CHOOSE_FROM(choices, 7, 8, 15, 16, 31, 32, 63); break;
    case 7: return (void)cursor_read(choices, &bits, sizeof bits), (int64_t)bits;
    default: return choose(choices, 10);
    }
    bits += choose(choices, 5) - 2UL;
    return (int64_t)(one_in(choices, 2) ? ~bits : bits);
}

static inline uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15; /* SplitMix64 */
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline struct cursor fill_random(void *bytes, size_t size, uint64_t seed) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)bytes)[i] = (uint8_t)next_random(&seed);
    return (struct cursor){bytes, size};
}

/* A finding. It aborts, so that a fuzzer keeps the input. */
#define REQUIRE(holds, ...)                                                                        \
    do {                                                                                           \
        if (holds) break;                                                                          \
        fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                                            \
        fprintf(stderr, __VA_ARGS__);                                                              \
        fputc('\n', stderr);                                                                       \
        abort();                                                                                   \
    } while (0)

#endif

/* Hands out the numbers from 1 up to below a count, as a state pool does its slots and pages. */
#ifndef UOPD_NUMBERS_H
#define UOPD_NUMBERS_H

#include <stdint.h>

struct numbers {
    uint32_t *free; /* has room for all */
    uint32_t count, free_count;
};

/* The lowest go out first. */
static inline void numbers_open(struct numbers *numbers, uint32_t count) {
    numbers->count = count;
    for (uint32_t number = count; number > 1;) numbers->free[numbers->free_count++] = --number;
}

static inline uint32_t numbers_capacity(const struct numbers *numbers) {
    return numbers->count ? numbers->count - 1 : 0;
}

static inline uint32_t numbers_in_use(const struct numbers *numbers) {
    return numbers_capacity(numbers) - numbers->free_count;
}

/* One must be free. */
static inline uint32_t numbers_take(struct numbers *numbers) {
    return numbers->free[--numbers->free_count];
}

static inline void numbers_give(struct numbers *numbers, uint32_t number) {
    numbers->free[numbers->free_count++] = number;
}

#endif

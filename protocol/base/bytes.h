/* A growing string of bytes, and a cursor that reads one without leaving it. */
#ifndef UOPD_BYTES_H
#define UOPD_BYTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> /* MIN and MAX */

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define DIVIDE_UP(value, step) (((value) + (step)-1) / (step))
#define ROUND_UP(value, step) (DIVIDE_UP(value, step) * (step))

/* Starts as {0}. Once memory runs out `failed` is set and appending does nothing, so a writer
 * checks once, at its end. A NUL follows the last byte. */
struct bytes {
    char *data;
    size_t size, capacity;
    bool failed;
};

/* Makes room for `size` more bytes, and returns where they go without counting them; or NULL. */
void *bytes_reserve(struct bytes *bytes, size_t size);
void bytes_append(struct bytes *bytes, const void *data, size_t size);
void bytes_print(struct bytes *bytes, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void bytes_free(struct bytes *bytes);

bool are_zeros(const void *data, size_t size);

/* A quick hash for tables and checksums. It does not resist an adversary. */
uint64_t hash_bytes(const void *data, size_t size);

/* A checksum that is fast enough for gigabytes. `sum` is that of the pieces before this one. */
uint64_t checksum_bytes(uint64_t sum, const void *data, size_t size);

struct cursor {
    const char *data;
    size_t size;
};

/* Copies the next `size` bytes out, or returns false and stays put. */
bool cursor_read(struct cursor *cursor, void *out, size_t size);

/* Returns the next `count` elements in place, or NULL. The caller knows their alignment. */
const void *cursor_take(struct cursor *cursor, size_t count, size_t element_size);

#endif

#include "protocol/base/bytes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *bytes_reserve(struct bytes *bytes, size_t size) {
    if (size > SIZE_MAX / 4) bytes->failed = true;
    if (bytes->failed) return NULL;
    if (bytes->size + size >= bytes->capacity) {
        size_t capacity = MAX(bytes->size + size + 64, bytes->capacity * 2);
        char *data = realloc(bytes->data, capacity);
        if (!data) {
            bytes->failed = true;
            return NULL;
        }
        bytes->data = data;
        bytes->capacity = capacity;
    }
    return bytes->data + bytes->size;
}

void bytes_append(struct bytes *bytes, const void *data, size_t size) {
    char *room = bytes_reserve(bytes, size);
    if (!room) return;
    if (size) memcpy(room, data, size);
    room[size] = '\0';
    bytes->size += size;
}

void bytes_print(struct bytes *bytes, const char *format, ...) {
    for (size_t wanted = 128; bytes_reserve(bytes, wanted);) {
        size_t room = bytes->capacity - bytes->size;
        va_list arguments;
        va_start(arguments, format);
        wanted = (size_t)vsnprintf(bytes->data + bytes->size, room, format, arguments);
        va_end(arguments);
        if (wanted < room) {
            bytes->size += wanted;
            return;
        }
    }
}

void bytes_free(struct bytes *bytes) {
    free(bytes->data);
    *bytes = (struct bytes){0};
}

bool are_zeros(const void *data, size_t size) {
    const char *bytes = data;
    return !size || (!*bytes && memcmp(bytes, bytes + 1, size - 1) == 0);
}

uint64_t hash_bytes(const void *data, size_t size) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return hash;
}

uint64_t checksum_bytes(uint64_t sum, const void *data, size_t size) {
    enum { LANES = 4 }; /* which a core multiplies side by side */
    uint64_t lanes[LANES + 1] = {sum}, words[LANES];
    const char *next = data;
    for (; size >= sizeof words; size -= sizeof words, next += sizeof words) {
        memcpy(words, next, sizeof words);
        for (unsigned i = 0; i < LANES; i++) {
            uint64_t mixed = (lanes[i] ^ words[i]) * 0x9e3779b97f4a7c15;
            lanes[i] = mixed ^ mixed >> 29;
        }
    }
    lanes[LANES] = hash_bytes(next, size);
    return hash_bytes(lanes, sizeof lanes);
}

const void *cursor_take(struct cursor *cursor, size_t count, size_t element_size) {
    if (count > cursor->size / element_size) return NULL;
    const char *start = cursor->data;
    cursor->data += count * element_size;
    cursor->size -= count * element_size;
    return start;
}

bool cursor_read(struct cursor *cursor, void *out, size_t size) {
    const void *start = cursor_take(cursor, size, 1);
    if (start) memcpy(out, start, size);
    return start != NULL;
}

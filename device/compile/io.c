#include "device/compile/io.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <unistd.h>

#include "protocol/base/clock.h"

enum { MAX_MESSAGE = 1 << 30 };

bool write_fully(int descriptor, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t moved = write(descriptor, (const char *)data + done, size - done);
        if (moved < 0 && errno != EINTR) return false;
        done += (size_t)MAX(moved, 0);
    }
    return true;
}

static bool await_input(int descriptor, uint64_t deadline) {
    for (uint64_t now = clock_ns(); now < deadline; now = clock_ns()) {
        int milliseconds = (int)MIN((deadline - now) / MILLISECOND + 1, INT_MAX);
        if (poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, milliseconds) > 0) return true;
    }
    errno = ETIMEDOUT;
    return false;
}

bool read_fully(int descriptor, void *data, size_t size, uint64_t deadline) {
    for (size_t done = 0; done < size;) {
        if (deadline && !await_input(descriptor, deadline)) return false;
        ssize_t moved = read(descriptor, (char *)data + done, size - done);
        if (moved == 0) errno = EPIPE;
        if (moved <= 0 && errno != EINTR) return false;
        done += (size_t)MAX(moved, 0);
    }
    return true;
}

bool write_message(int descriptor, const void *data, size_t size) {
    uint64_t length = size;
    return write_fully(descriptor, &length, sizeof length) && write_fully(descriptor, data, size);
}

bool read_message(int descriptor, struct bytes *message, uint64_t deadline) {
    uint64_t size;
    if (!read_fully(descriptor, &size, sizeof size, deadline)) return false;
    char *room = size <= MAX_MESSAGE ? bytes_reserve(message, size) : NULL;
    if (!room) errno = ENOMEM;
    if (!room || !read_fully(descriptor, room, size, deadline)) return false;
    room[size] = '\0';
    message->size += size;
    return true;
}

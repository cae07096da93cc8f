#include "protocol/wire/link.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/bytes.h"

enum { RING_SIZE = 1 << 20 };

/* What one end writes. All but `awake` are written by that end alone. */
struct link_side {
    _Alignas(128) _Atomic uint64_t sent;
    _Alignas(128) _Atomic uint64_t received;
    _Alignas(128) _Atomic uint32_t awake;
    _Atomic uint32_t crowded;
    _Alignas(128) char ring[RING_SIZE];
};

struct link_memory {
    struct link_side sides[2];
};

static struct link_side *ours(const struct link *link) {
    return &link->memory->sides[link->end];
}

static struct link_side *theirs(const struct link *link) {
    return &link->memory->sides[!link->end];
}

int link_create_memory(void) {
    int descriptor = memfd_create("uopd-link", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0) return -1;
    /* Unsealed, a client could shrink the memory and so kill the daemon with SIGBUS. */
    if (ftruncate(descriptor, sizeof(struct link_memory)) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

bool link_map(struct link *link, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || status.st_size != sizeof *link->memory) return false;
    void *memory =
        mmap(NULL, sizeof *link->memory, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory != MAP_FAILED) link->memory = memory;
    return memory != MAP_FAILED;
}

void link_share(struct link *link) {
    link->shared = true;
}

static ssize_t socket_result(ssize_t moved) {
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    return moved > 0 ? moved : -1;
}

ssize_t link_send(struct link *link, const void *data, size_t size) {
    if (!size) return 0;
    if (!link->shared)
        return socket_result(send(link->socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL));
    /* Acquire: the other end has finished copying out the bytes that we overwrite. */
    uint64_t used =
        link->sent - atomic_load_explicit(&theirs(link)->received, memory_order_acquire);
    if (used > RING_SIZE) return -1;
    size = MIN(size, RING_SIZE - used);
    size_t start = link->sent % RING_SIZE, first = MIN(size, RING_SIZE - start);
    memcpy(ours(link)->ring + start, data, first);
    memcpy(ours(link)->ring, (const char *)data + first, size - first);
    link->sent += size;
    atomic_store_explicit(&ours(link)->sent, link->sent, memory_order_release);
    return (ssize_t)size;
}

ssize_t link_receive(struct link *link, void *data, size_t size) {
    if (!size) return 0;
    if (!link->shared) return socket_result(recv(link->socket, data, size, MSG_DONTWAIT));
    uint64_t ready =
        atomic_load_explicit(&theirs(link)->sent, memory_order_acquire) - link->received;
    if (ready > RING_SIZE) return -1;
    if (!ready) return 0;
    size = MIN(size, ready);
    size_t start = link->received % RING_SIZE, first = MIN(size, RING_SIZE - start);
    memcpy(data, theirs(link)->ring + start, first);
    memcpy((char *)data + first, theirs(link)->ring, size - first);
    link->received += size;
    atomic_store_explicit(&ours(link)->received, link->received, memory_order_release);
    return (ssize_t)size;
}

void link_notify(struct link *link) {
    if (!link->shared) return;
    /* Pairs with the fence in link_sleep: either it sees our position, or we see it asleep. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&theirs(link)->awake, memory_order_relaxed)) return;
    atomic_store(&theirs(link)->awake, 1);
    (void)send(link->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); /* a full socket wakes it too */
}

bool link_has_input(const struct link *link) {
    return link->shared &&
           atomic_load_explicit(&theirs(link)->sent, memory_order_relaxed) != link->received;
}

void link_set_crowded(struct link *link, bool crowded) {
    if (link->shared && atomic_load_explicit(&ours(link)->crowded, memory_order_relaxed) != crowded)
        atomic_store_explicit(&ours(link)->crowded, crowded, memory_order_relaxed);
}

bool link_is_crowded(const struct link *link) {
    return link->shared && atomic_load_explicit(&theirs(link)->crowded, memory_order_relaxed);
}

short link_sleep(struct link *link, short wanted) {
    if (!link->shared) return wanted;
    atomic_store_explicit(&ours(link)->awake, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    bool has_room = link->sent - atomic_load(&theirs(link)->received) != RING_SIZE;
    bool ready = ((wanted & POLLIN) && link_has_input(link)) || ((wanted & POLLOUT) && has_room);
    return ready ? 0 : POLLIN;
}

bool link_wake(struct link *link, bool readable) {
    if (!link->shared) return true;
    atomic_store_explicit(&ours(link)->awake, 1, memory_order_relaxed);
    char bells[256];
    return !readable || socket_result(recv(link->socket, bells, sizeof bells, MSG_DONTWAIT)) >= 0;
}

void link_close(struct link *link) {
    if (link->memory) munmap(link->memory, sizeof *link->memory);
    if (link->socket >= 0) close(link->socket);
    *link = (struct link){.socket = -1};
}

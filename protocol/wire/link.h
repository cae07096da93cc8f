/* A link: the byte streams between a client and the daemon, over a socket or shared memory.
 *
 * A link starts on its socket. Once both ends have mapped the same memory and called link_share,
 * the same bytes travel through two rings, with no system call while both ends are awake. The
 * socket then only wakes a sleeping end, and shows when the other is gone.
 *
 * Neither end trusts the memory: each keeps its own positions, and copies bytes out before use.
 * No call blocks. */
#ifndef UOPD_LINK_H
#define UOPD_LINK_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum link_end { LINK_CLIENT, LINK_DAEMON };

struct link {
    int socket;
    enum link_end end;
    struct link_memory *memory;
    bool shared;
    uint64_t sent, received;
};

/* Returns a descriptor of new memory that cannot be resized, for both ends to map; or -1. */
int link_create_memory(void);
bool link_map(struct link *link, int descriptor);

/* Moves both streams to the mapped memory. */
void link_share(struct link *link);

/* Each returns how many bytes it moved, which may be 0, or -1 if the link is broken. */
ssize_t link_send(struct link *link, const void *data, size_t size);
ssize_t link_receive(struct link *link, void *data, size_t size);

/* Wakes the other end if it sleeps. Call it after a run of sends and receives that moved bytes. */
void link_notify(struct link *link);

/* Whether a shared link has bytes to receive. It is cheap enough to spin on. */
bool link_has_input(const struct link *link);

/* Tells the other end whether cores are too few for it to spin; and what that end has told. */
void link_set_crowded(struct link *link, bool crowded);
bool link_is_crowded(const struct link *link);

/* Asks to be woken, and returns the poll(2) events to wait for on the socket; or 0 if the link is
 * ready now. `wanted` is POLLIN, POLLOUT or both. */
short link_sleep(struct link *link, short wanted);

/* Ends a sleep. If the socket was `readable` this empties it, and returns false at its end; bytes
 * that the other end sent before it left can still be received. */
bool link_wake(struct link *link, bool readable);

void link_close(struct link *link);

#endif

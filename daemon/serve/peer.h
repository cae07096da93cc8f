/* A peer: the daemon's end of a link. It cuts what comes in into frames, and buffers what goes out.
 * It never waits, and knows nothing of what frames mean. */
#ifndef UOPD_PEER_H
#define UOPD_PEER_H

#include <uv.h>

#include "protocol/wire/link.h"
#include "protocol/wire/wire.h"

enum { PEER_READ_AHEAD = 64 << 10 };

/* Starts as {0}, but for its link and poll. */
struct peer {
    struct link link;
    uv_poll_t poll;
    int events; /* that `poll` watches */
    struct bytes input, output;
    size_t input_start, output_start;
    bool readable; /* the socket may have bytes */
    bool starving; /* it waits for more bytes */
    bool moved;    /* some bytes came or went since its user cleared this */
    bool broken;   /* the link has failed, or memory ran out */
    bool hung_up;
};

/* Receives until `wanted` bytes are there to be read. Returns whether they are. */
bool peer_fill(struct peer *peer, size_t wanted);

/* The header that lies `offset` bytes into those, and the body of the first frame. */
struct frame peer_frame(const struct peer *peer, size_t offset);
struct cursor peer_body(const struct peer *peer);

static inline void peer_consume(struct peer *peer, const struct frame *frame) {
    peer->input_start += frame_length(frame);
    peer->moved = true;
}

void peer_send(struct peer *peer, enum reply type, uint64_t serial, const void *body, size_t size);
void peer_send_error(struct peer *peer, uint64_t serial, const struct error *error);
void peer_flush(struct peer *peer);

/* Whether the client has so much left to read that it gets no more for now. */
bool peer_is_backed_up(const struct peer *peer);

/* Answers a hello with the device, and offers shared memory if there is any to be had. */
bool peer_welcome(struct peer *peer, uint64_t serial, const struct uopd_device *device);

/* Moves to that memory, after the frame `request`. */
bool peer_share(struct peer *peer, const struct frame *request, struct error *error);

/* POLLIN and POLLOUT, as it waits for them. */
short peer_wants(const struct peer *peer);

/* Has `on_socket` hear of those. */
void peer_watch(struct peer *peer, uv_poll_cb on_socket);

/* Tells the client why, unless that is NULL, and sends nothing more. */
void peer_hang_up(struct peer *peer, const struct error *why);

/* Once its poll is closed. */
void peer_free(struct peer *peer);

#endif

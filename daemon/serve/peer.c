#include "daemon/serve/peer.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { KEPT_CAPACITY = 4 << 20, BACKLOG_BYTES = 1 << 20 };

/* Drops the first `*start` bytes. */
static void compact(struct bytes *bytes, size_t *start) {
    if (!*start) return;
    bytes->size -= *start;
    memmove(bytes->data, bytes->data + *start, bytes->size);
    *start = 0;
    if (!bytes->size && bytes->capacity > KEPT_CAPACITY) bytes_free(bytes);
}

static bool receive(struct peer *peer, size_t wanted) {
    struct bytes *input = &peer->input;
    if (peer->link.shared ? !link_has_input(&peer->link) : !peer->readable) return false;
    compact(input, &peer->input_start);
    /* No more is set aside than has come, so a header alone cannot take much memory. */
    size_t size = MAX(MIN(wanted - input->size, MAX(input->size, WIRE_MAX_DATA)), PEER_READ_AHEAD);
    char *room = bytes_reserve(input, size);
    ssize_t received = room ? link_receive(&peer->link, room, size) : -1;
    peer->broken |= received < 0;
    if (received <= 0) return peer->readable = false;
    input->size += (size_t)received;
    return peer->moved = true;
}

bool peer_fill(struct peer *peer, size_t wanted) {
    while ((peer->starving = peer->input.size - peer->input_start < wanted))
        if (!receive(peer, wanted)) return false;
    return true;
}

struct frame peer_frame(const struct peer *peer, size_t offset) {
    struct frame frame;
    memcpy(&frame, peer->input.data + peer->input_start + offset, sizeof frame);
    return frame;
}

struct cursor peer_body(const struct peer *peer) {
    return (struct cursor){peer->input.data + peer->input_start + sizeof(struct frame),
                           peer_frame(peer, 0).size};
}

void peer_send(struct peer *peer, enum reply type, uint64_t serial, const void *body, size_t size) {
    static const char padding[8];
    if (peer->hung_up) return;
    struct frame frame = {.size = (uint32_t)size, .type = type, .serial = serial};
    bytes_append(&peer->output, &frame, sizeof frame);
    bytes_append(&peer->output, body, size);
    bytes_append(&peer->output, padding, ROUND_UP(size, 8) - size);
}

void peer_send_error(struct peer *peer, uint64_t serial, const struct error *error) {
    _Static_assert(offsetof(struct error, text) == sizeof(uint32_t),
                   "an error is its own wire form");
    peer_send(peer, REPLY_ERROR, serial, error, sizeof(uint32_t) + strlen(error->text));
}

void peer_flush(struct peer *peer) {
    struct bytes *output = &peer->output;
    if (output->size == peer->output_start && !output->failed) return;
    ssize_t sent = output->failed ? -1
                                  : link_send(&peer->link, output->data + peer->output_start,
                                              output->size - peer->output_start);
    peer->broken |= sent < 0;
    peer->moved |= sent > 0;
    peer->output_start += (size_t)MAX(sent, 0);
    if (peer->output_start >= output->size / 2) compact(output, &peer->output_start);
}

bool peer_is_backed_up(const struct peer *peer) {
    return peer->output.size - peer->output_start > BACKLOG_BYTES;
}

/* It is the first thing sent, so the socket has room for it. */
static bool send_with_descriptor(const struct peer *peer, struct iovec answer, int descriptor) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof descriptor)];
    } control = {{CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct msghdr message = {.msg_iov = &answer, .msg_iovlen = 1};
    if (descriptor >= 0) message.msg_control = &control, message.msg_controllen = sizeof control;
    return sendmsg(peer->link.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) ==
           (ssize_t)answer.iov_len;
}

bool peer_welcome(struct peer *peer, uint64_t serial, const struct uopd_device *device) {
    struct {
        struct frame frame;
        struct uopd_device device;
    } answer = {{sizeof *device, REPLY_DONE, 0, serial}, *device};
    struct iovec bytes = {&answer, sizeof answer};
    int descriptor = link_create_memory();
    bool mapped = descriptor >= 0 && link_map(&peer->link, descriptor);
    bool sent = (mapped && send_with_descriptor(peer, bytes, descriptor)) ||
                send_with_descriptor(peer, bytes, -1);
    if (descriptor >= 0) close(descriptor);
    return sent;
}

bool peer_share(struct peer *peer, const struct frame *request, struct error *error) {
    if (!peer->link.memory || peer->link.shared || peer->output.size)
        return fail(error, UOPD_INVALID, "a share must follow the hello that offered memory");
    link_share(&peer->link);
    peer->input.size = peer->input_start + frame_length(request); /* the rest only wakes */
    return true;
}

short peer_wants(const struct peer *peer) {
    return (short)((peer->starving ? POLLIN : 0) | (peer->output.size ? POLLOUT : 0));
}

void peer_watch(struct peer *peer, uv_poll_cb on_socket) {
    int wanted = peer->link.shared ? POLLIN : peer_wants(peer);
    int events =
        UV_DISCONNECT | (wanted & POLLIN ? UV_READABLE : 0) | (wanted & POLLOUT ? UV_WRITABLE : 0);
    if (events != peer->events) uv_poll_start(&peer->poll, events, on_socket);
    peer->events = events;
}

void peer_hang_up(struct peer *peer, const struct error *why) {
    if (why) {
        peer_send_error(peer, 0, why);
        peer_flush(peer);
    }
    peer->hung_up = true;
    uv_poll_stop(&peer->poll);
    shutdown(peer->link.socket, SHUT_RDWR);
}

void peer_free(struct peer *peer) {
    link_close(&peer->link);
    bytes_free(&peer->input);
    bytes_free(&peer->output);
}

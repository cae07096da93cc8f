#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "protocol/wire/link.h"
#include "tests/protocol/expect.h"

static struct link client, server;

static void connect_ends(void) {
    int pair[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    client = (struct link){.socket = pair[0], .end = LINK_CLIENT};
    server = (struct link){.socket = pair[1], .end = LINK_DAEMON};
}

static void close_ends(void) {
    link_close(&client);
    link_close(&server);
}

static void share(void) {
    int memory = link_create_memory();
    cr_assert(link_map(&client, memory) && link_map(&server, memory));
    cr_expect_neq(ftruncate(memory, 0), 0, "one end could shrink the other's memory");
    close(memory);
    link_share(&client);
    link_share(&server);
}

static bool rings(const struct link *link) {
    return poll(&(struct pollfd){.fd = link->socket, .events = POLLIN}, 1, 0) == 1;
}

/* Sizes that divide nothing, so that pieces straddle the ring's end. */
static void stream_bytes(void) {
    enum { TOTAL = 5 << 20, PERIOD = 251 };
    static unsigned char pattern[70001 + PERIOD], piece[30011];
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = i % PERIOD;
    for (size_t sent = 0, received = 0; received < TOTAL;) {
        ssize_t out = link_send(&client, pattern + sent % PERIOD, sizeof pattern - PERIOD);
        ssize_t in = link_receive(&server, piece, sizeof piece);
        cr_assert(out >= 0 && in > 0);
        cr_assert_eq(memcmp(piece, pattern + received % PERIOD, (size_t)in), 0);
        sent += (size_t)out;
        received += (size_t)in;
    }
}

TestSuite(link, .init = connect_ends, .fini = close_ends);

Test(link, bytes_keep_their_order_on_the_socket) {
    stream_bytes();
}

Test(link, bytes_keep_their_order_in_shared_memory) {
    share();
    stream_bytes();
}

Test(link, only_a_sleeping_end_is_woken) {
    share();
    link_wake(&server, false);
    link_send(&client, "a", 1);
    link_notify(&client);
    cr_expect(link_has_input(&server) && !rings(&server));
    cr_expect_eq(link_sleep(&server, POLLIN), 0, "it slept with input waiting");

    link_receive(&server, &(char){0}, 1);
    cr_expect_eq(link_sleep(&server, POLLIN), POLLIN);
    link_send(&client, "b", 1);
    link_notify(&client);
    cr_expect(rings(&server));
    cr_expect(link_wake(&server, true) && !rings(&server));
}

Test(link, an_end_hears_when_it_should_not_spin) {
    share();
    cr_expect(!link_is_crowded(&client));
    link_set_crowded(&server, true);
    cr_expect(link_is_crowded(&client) && !link_is_crowded(&server));
    link_set_crowded(&server, false);
    cr_expect(!link_is_crowded(&client));
}

Test(link, a_sender_sleeps_until_there_is_room) {
    static char block[1 << 16];
    share();
    while (link_send(&client, block, sizeof block) > 0) continue;
    cr_expect_eq(link_sleep(&client, POLLOUT), POLLIN);
    link_receive(&server, block, 8);
    link_notify(&server);
    cr_expect(rings(&client));
    cr_expect_eq(link_send(&client, block, sizeof block), 8);
}

Test(link, last_words_outlive_their_sender) {
    char words[4] = {0};
    share();
    link_send(&server, "bye", 3);
    link_close(&server);
    cr_expect(rings(&client) && !link_wake(&client, true));
    cr_expect_eq(link_receive(&client, words, sizeof words), 3);
    cr_expect_str_eq(words, "bye");
}

Test(link, a_false_position_breaks_the_link) {
    char byte;
    share();
    client.sent += 1ull << 40;
    client.received = server.sent + (1ull << 40);
    cr_expect_eq(link_send(&client, "a", 1), -1);
    cr_expect_eq(link_receive(&client, &byte, 1), -1);
}

Test(link, memory_of_another_size_is_not_mapped) {
    cr_expect_not(link_map(&client, client.socket));
}

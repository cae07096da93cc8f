/* A libFuzzer target for all that the daemon does with a client's bytes. Each input is one session
 * with the real server: requests that are well formed, until some of their bytes are changed.
 * Meanwhile a bystander must keep being served, and keep its data. */
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "protocol/wire/wire.h"
#include "tests/daemon/inner_daemon.h"
#include "tests/fuzz/generate.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum { IDS = 4, MOST = 4, BUFFER_BYTES = 256, VIEW_BYTES = 32, CHECK_EVERY = 16 };
enum { PATIENCE_MS = 20, MAX_REPLIES = 256 }; /* for sessions that would never end */

/* Program 1 of every session. Its index comes from data, so that it can fault. */
static const char gather[] = "%0 = buffer i32 8\n%1 = buffer u8 8\n%2 = scalar i32 0 8\n"
                             "%3 = block i32 %2 0\n%4 = load u8 %1 %3\n%5 = load i32 %0 %4\n"
                             "%6 = add i32 %5 %3\nstore %0 %3 %6\n";

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static struct bytes opening; /* a hello, and some objects for later requests to name */
static uopd_session *bystander;
static struct uopd_view canary = {.size = BUFFER_BYTES};
static uint8_t canary_bytes[BUFFER_BYTES];

#define APPEND(bytes, ...) bytes_append(bytes, &(__VA_ARGS__), sizeof(__VA_ARGS__))

static uint64_t choose_near(struct cursor *choices, uint64_t usual) {
    return one_in(choices, 16) ? (uint64_t)choose_number(choices) : usual;
}

static void choose_name(struct cursor *choices, char name[WIRE_NAME_SIZE]) {
    memset(name, 0, WIRE_NAME_SIZE);
    memset(name, 'a' + (int)choose(choices, 2), one_in(choices, 32) ? WIRE_NAME_SIZE : 1);
}

static uint32_t choose_user(struct cursor *choices) {
    return (uint32_t)choose_near(choices, WIRE_ANY_USER);
}

static uint32_t choose_id(struct cursor *choices) {
    return (uint32_t)choose_near(choices, 1 + choose(choices, IDS));
}

static struct uopd_view choose_view(struct cursor *choices, uint32_t inputs) {
    struct uopd_view view = {0};
    if (inputs && one_in(choices, 2))
        view.input = choose(choices, inputs);
    else
        view.buffer = (uint32_t)choose_near(choices, 1 + choose(choices, 2));
    view.offset = choose_near(choices, view.buffer ? 4 * choose(choices, 32) : 0);
    view.size = choose_near(choices, VIEW_BYTES);
    if (one_in(choices, 4))
        return attached_view(choose_id(choices), choose(choices, 3), view.offset, view.size);
    return view;
}

static void append_views(struct cursor *choices, uint32_t count, struct bytes *body) {
    while (count--) {
        struct uopd_view view = choose_view(choices, 0);
        APPEND(body, view);
    }
}

static void append_numbers(struct cursor *choices, uint32_t count, struct bytes *body) {
    while (count--) bytes_append(body, &(int64_t){choose_number(choices)}, sizeof(int64_t));
}

static void append_batch(struct cursor *choices, bool stored, struct bytes *body) {
    struct uopd_call calls[MOST];
    struct uopd_view views[MOST * MOST];
    struct uopd_scalar scalars[MOST * MOST];
    struct uopd_batch batch = {calls, views, scalars, .call_count = choose(choices, MOST)};
    batch.input_count = stored ? choose(choices, 3) : 0;
    batch.variable_count = stored ? choose(choices, 2) : 0;
    for (struct uopd_call *call = calls; call < calls + batch.call_count; call++) {
        call->program = (uint32_t)CHOOSE_FROM(choices, 1, 1, 0, 2, 3);
        call->view_count = one_in(choices, 16) ? choose(choices, MOST) : 2;
        call->scalar_count = one_in(choices, 16) ? choose(choices, MOST) : call->program != 0;
        call->block_limit = (uint32_t)choose_near(choices, 0);
        for (uint32_t i = 0; i < call->view_count; i++)
            views[batch.view_count++] = choose_view(choices, batch.input_count);
        for (uint32_t i = 0; i < call->scalar_count; i++) {
            scalars[batch.scalar_count].value = choose_number(choices);
            scalars[batch.scalar_count++].variable = choose(choices, batch.variable_count + 1);
        }
    }
    batch_encode(&batch, body);
}

static uint32_t append_replay(struct cursor *choices, struct bytes *body) {
    struct wire_replay replay = {.batch = choose_id(choices)};
    bool attached = one_in(choices, 2);
    if (attached) replay.batch = attached_entry((uint32_t)replay.batch, choose(choices, 3));
    replay.input_count = choose(choices, attached ? 1 : 3);
    replay.variable_count = choose(choices, 2);
    APPEND(body, replay);
    append_views(choices, replay.input_count, body);
    append_numbers(choices, replay.variable_count, body);
    return replay.variable_count;
}

static void append_loop(struct cursor *choices, struct bytes *body) {
    struct wire_loop loop = {.rounds = choose_near(choices, choose(choices, MOST))};
    uint32_t *fields[] = {&loop.output_count, &loop.feed_count, &loop.stop_count, &loop.stop_offset,
                          &loop.stop_size};
    for (size_t i = 0; i < COUNT_OF(fields); i++) *fields[i] = choose(choices, 3);
    APPEND(body, loop);
    append_views(choices, loop.output_count + 2 * loop.feed_count, body);
    append_numbers(choices, loop.stop_count, body);
    append_numbers(choices, append_replay(choices, body), body);
}

static struct wire_pool choose_pool(struct cursor *choices) {
    struct wire_pool pool = {.slots = (uint32_t)choose_near(choices, 2)};
    pool.pages = (uint32_t)choose_near(choices, 0);
    pool.positions = (uint32_t)choose_near(choices, PAGE_POSITIONS);
    pool.page_table = (uint32_t)choose_near(choices, 1);
    return pool;
}

static void append_model(struct cursor *choices, struct bytes *body) {
    uint32_t ports = 2 * choose(choices, 2);
    struct wire_model model = {.buffer_count = (uint32_t)choose_near(choices, 2),
                               .entry_count = 1 + choose(choices, 2),
                               .transient = one_in(choices, 2)};
    model.port_count = ports * model.entry_count;
    model.array_count = 3;
    model.user = choose_user(choices);
    model.share = (uint16_t)choose(choices, 3);
    choose_name(choices, model.name);
    bool has_pool = one_in(choices, 3); /* the second buffer, in which the first then lies */
    if (has_pool) model.pool = choose_pool(choices);
    APPEND(body, model);
    for (uint32_t id = 1; id <= 2; id++) {
        struct wire_model_buffer buffer = {.buffer = (uint32_t)choose_near(choices, id)};
        buffer.role = choose(choices, 2 * ROLE_COUNT) % (ROLE_COUNT + 1);
        if (has_pool && id == 2) buffer.role = ROLE_POOL;
        buffer.pool = (uint32_t)choose_near(choices, has_pool && id == 1 ? 2 : 0);
        buffer.lines = (uint32_t)choose_near(choices, 0);
        buffer.size = choose_near(choices, 0);
        APPEND(body, buffer);
    }
    for (uint32_t i = 0; i < model.entry_count; i++) {
        struct wire_entry entry = {.batch = one_in(choices, 4) ? choose_id(choices) : 1,
                                   .family = ports != 0,
                                   .input_count = ports / 2,
                                   .output_count = ports / 2};
        entry.rows = (uint32_t)choose_near(choices, i + 1);
        entry.roster = (uint32_t)choose_near(choices, has_pool ? i * choose(choices, 3) : 0);
        entry.key = choose(choices, MOST);
        entry.reach.variables = choose_near(choices, 0);
        entry.reach.more = choose_near(choices, 0);
        APPEND(body, entry);
    }
    for (uint32_t i = 0; i < model.port_count; i++)
        APPEND(body,
               (struct wire_port){choose(choices, 3), (uint32_t)choose_near(choices, 1),
                                  choose_near(choices, 0), choose_near(choices, 8 + i / 2 * 8)});
    for (uint32_t i = 0; i < model.array_count; i++) {
        struct wire_array array = {.key = choose(choices, 2 * MOST)};
        array.offset = choose_near(choices, 0);
        array.size = choose_near(choices, BUFFER_BYTES);
        array.buffer = (uint32_t)choose_near(choices, i % 2);
        APPEND(body, array);
    }
}

static void append_name(struct cursor *choices, struct bytes *body) {
    struct wire_name name = {.id = choose_id(choices)};
    name.user = choose_user(choices);
    choose_name(choices, name.name);
    APPEND(body, name);
}

static void append_body(struct cursor *choices, unsigned type, struct bytes *body) {
    struct wire_object object = {.id = choose_id(choices)};
    switch (type) {
    case REQUEST_HELLO: APPEND(body, (struct wire_hello){WIRE_MAGIC, (uint32_t)object.id}); break;
    case REQUEST_WRITE: append_views(choices, 1, body), append_numbers(choices, 4, body); break;
    case REQUEST_READ: append_views(choices, 1, body); break;
    case REQUEST_PROGRAM_CREATE:
        APPEND(body, object), generate_program(choices, 4, false, body);
        break;
    case REQUEST_BATCH_CREATE: APPEND(body, object), append_batch(choices, true, body); break;
    case REQUEST_RUN: append_batch(choices, false, body); break;
    case REQUEST_REPLAY: append_replay(choices, body); break;
    case REQUEST_LOOP: append_loop(choices, body); break;
    case REQUEST_MODEL_PUBLISH: append_model(choices, body); break;
    case REQUEST_MODEL_ATTACH:
    case REQUEST_MODEL_UNLOAD: append_name(choices, body); break;
    case REQUEST_MODEL_RESET:
        APPEND(body, (struct wire_reset){object.id, choose(choices, 2)});
        break;
    case REQUEST_MODEL_FORK:
        APPEND(body, (struct wire_fork){object.id, (uint64_t)choose_number(choices)});
        break;
    default: object.size = choose_near(choices, BUFFER_BYTES), APPEND(body, object);
    }
}

/* Takes `body`. */
static void append_frame(struct bytes *stream, unsigned type, unsigned flags, struct bytes *body) {
    APPEND(stream, (struct frame){(uint32_t)body->size, type, flags, stream->size + 1});
    bytes_append(stream, body->data, body->size);
    bytes_append(stream, &(uint64_t){0}, ROUND_UP(body->size, 8) - body->size);
    bytes_free(body);
}

static void append_request(struct cursor *choices, struct bytes *stream) {
    struct bytes body = {0};
    unsigned type = choose(choices, REQUEST_COUNT + 1), flags = choose(choices, 8);
    if (type == REQUEST_SHARE && !one_in(choices, 16)) type = REQUEST_RUN; /* it ends the stream */
    append_body(choices, type, &body);
    if (one_in(choices, 16)) body.size = choose(choices, (uint32_t)body.size + 1);
    size_t start = stream->size;
    append_frame(stream, type, flags, &body);
    while (one_in(choices, 8)) {
        size_t at = start + choose(choices, (uint32_t)(stream->size - start));
        stream->data[at] = (char)choose(choices, 256);
    }
}

/* Reads replies until the one to `last`. The daemon may end the session, but never babbles. */
static void read_replies(int socket, uint64_t last) {
    static char body[WIRE_MAX_BODY];
    struct timeval patience = {.tv_usec = PATIENCE_MS * 1000};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    struct frame reply = {0};
    for (unsigned i = 0; i < MAX_REPLIES && reply.serial != last; i++) {
        if (recv(socket, &reply, sizeof reply, MSG_WAITALL) != sizeof reply) return;
        REQUIRE(reply.type >= REPLY_DONE && reply.type <= REPLY_NOTICE && reply.size <= sizeof body,
                "a reply of type %u and %u bytes", reply.type, reply.size);
        ssize_t size = (ssize_t)ROUND_UP(reply.size, 8UL);
        if (size && recv(socket, body, (size_t)size, MSG_WAITALL) != size) return;
        REQUIRE(!memmem(body, reply.size, canary_bytes + 64, 16), "a reply has another's bytes");
    }
}

static void check_bystander(void) {
    uint8_t bytes[sizeof canary_bytes];
    REQUIRE(uopd_read(bystander, &canary, bytes) == UOPD_OK, "%s", uopd_error());
    REQUIRE(memcmp(bytes, canary_bytes, sizeof bytes) == 0, "the bystander's bytes have changed");
    /* It leaves its bytes in freed memory too, for the next session to look for. */
    uint32_t old = canary.buffer;
    REQUIRE(uopd_buffer_create(bystander, canary.size, &canary.buffer) == UOPD_OK &&
                uopd_write(bystander, &canary, canary_bytes) == UOPD_OK &&
                uopd_buffer_destroy(bystander, old) == UOPD_OK,
            "%s", uopd_error());
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static unsigned sessions;
    struct cursor choices = {(const char *)data, size};
    struct bytes stream = {0};
    if (!one_in(&choices, 32)) bytes_append(&stream, opening.data, opening.size);
    while (choices.size) append_request(&choices, &stream);
    uint64_t last = stream.size + 1;
    append_frame(&stream, REQUEST_SYNCHRONIZE, FRAME_ANSWER, &(struct bytes){0});

    int client = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(connect(client, (struct sockaddr *)&address, sizeof address) == 0, "cannot connect");
    if (send(client, stream.data, stream.size, MSG_DONTWAIT) > 0) read_replies(client, last);
    close(client);
    bytes_free(&stream);
    if (++sessions % CHECK_EVERY == 0) check_bystander();
    return 0;
}

static void write_opening(void) {
    struct bytes body = {0};
    APPEND(&body, (struct wire_hello){WIRE_MAGIC, WIRE_VERSION});
    append_frame(&opening, REQUEST_HELLO, FRAME_ANSWER, &body);
    for (uint64_t id = 1; id <= 2; id++) {
        APPEND(&body, (struct wire_object){id, id * BUFFER_BYTES});
        append_frame(&opening, REQUEST_BUFFER_CREATE, 0, &body);
    }
    struct program program;
    struct error error;
    REQUIRE(program_parse(gather, strlen(gather), &program, &error), "%s", error.text);
    APPEND(&body, (struct wire_object){.id = 1});
    program_encode(&program, &body);
    append_frame(&opening, REQUEST_PROGRAM_CREATE, 0, &body);
    program_free(&program);
    struct uopd_view views[] = {{1, 0, 0, VIEW_BYTES}, {2, 0, 0, VIEW_BYTES}};
    struct uopd_batch batch = {&(struct uopd_call){1, 2, 1, 0},
                               views,
                               &(struct uopd_scalar){8, 0},
                               .call_count = 1,
                               .view_count = 2,
                               .scalar_count = 1};
    APPEND(&body, (struct wire_object){.id = 1});
    batch_encode(&batch, &body);
    append_frame(&opening, REQUEST_BATCH_CREATE, 0, &body);
}

/* Before LeakSanitizer looks, which then sees whatever any session left behind. */
static void finish(void) {
    check_bystander();
    uopd_disconnect(bystander);
    REQUIRE(inner_daemon_stop(), "the daemon did not drain");
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *path = inner_daemon_start((struct settings){
        .device = "cpu",
        .tier = TIER_INTERPRET,
        .workgroups = 1,
        .limits = {.memory = 64 << 20, .host_memory = 64 << 20},
    });
    REQUIRE(path, "the daemon did not start");
    strcpy(address.sun_path, path);
    write_opening();
    fill_random(canary_bytes, sizeof canary_bytes, 1);
    REQUIRE(uopd_connect(path, &bystander) == UOPD_OK &&
                uopd_buffer_create(bystander, canary.size, &canary.buffer) == UOPD_OK &&
                uopd_write(bystander, &canary, canary_bytes) == UOPD_OK,
            "%s", uopd_error());
    atexit(finish);
    return 0;
}

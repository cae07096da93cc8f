/* random-batches DEVICE TIER FIRST_SEED COUNT
 *
 * Runs random batches over overlapping views, from two sessions at once, on one workgroup and on
 * several. They must leave memory as their calls do when the host runs them one at a time.
 *
 * A call that wrote what it reads elsewhere would race with itself. So each buffer has two halves,
 * and a call reads from one and writes to the other, of any buffers. */
#include <pthread.h>
#include <string.h>

#include "device/kernel/abi.h"
#include "protocol/uopd.h"
#include "tests/daemon/inner_daemon.h"
#include "tests/fuzz/campaign.h"

enum { THREADS = 8, SKIPPED = 3, INPUTS = 4, REPLAYS = 5, SESSIONS = 2 };
enum { HALF = 12288, INPUT_SIZE = 9000 };         /* elements */
enum { NAMED_BUFFERS = 2, BUFFERS = 2 + INPUTS }; /* the rest are only ever inputs */
enum { MOST_CALLS = RING_CELLS / 4 };             /* which is more than a ring holds */

enum kind { MIX, GATHER, SUM, COPY };
static const uint32_t sizes[] = {8, 64, 2048}; /* of a program; a copy may have any */

/* They take the target, the source, the number of blocks and a salt, and leave SKIPPED alone. */
static const char prologue[] =
    "%%0 = buffer u32 %u\n%%1 = buffer u32 %u\n%%2 = const u32 %u\n%%3 = scalar u32 0 %u\n"
    "%%4 = scalar u32 0 4294967295\n%%5 = block u32 %%3 0\n%%6 = thread u32 0 8\n"
    "%%7 = const u32 8\n%%8 = mul u32 %%5 %%7\n%%9 = add u32 %%8 %%6\n%%10 = load u32 %%1 %%9\n%s";
static const char *const bodies[] = {
    [MIX] = "%11 = load u32 %0 %9 3\n%12 = const u32 5\n%13 = mul u32 %11 %12\n"
            "%14 = add u32 %13 %10\n%15 = add u32 %14 %4\nstore %0 %9 %15 3\n",
    [GATHER] = "%11 = mod u32 %10 %2\n%12 = load u32 %1 %11\n%13 = add u32 %12 %9\n"
               "%14 = xor u32 %13 %4\nstore %0 %9 %14 3\n",
    [SUM] = "%11 = local u32 8\nstore %11 %6 %10\nbarrier\n%12 = const u32 7\n"
            "%13 = sub u32 %12 %6\n%14 = load u32 %11 %13\n%15 = add u32 %14 %10\n"
            "%16 = add u32 %15 %4\nstore %0 %9 %16 3\n",
};

struct tester {
    const char *socket;
    uint64_t seed, end_seed, state;
    uopd_session *session;
    uint32_t programs[COPY][COUNT_OF(sizes)], buffers[BUFFERS];
    uint32_t memory[BUFFERS][2 * HALF], found[2 * HALF];

    enum kind kinds[MOST_CALLS];
    struct uopd_call calls[MOST_CALLS];
    struct uopd_view views[2 * MOST_CALLS], inputs[INPUTS];
    struct uopd_scalar scalars[2 * MOST_CALLS];
    int64_t variables[2]; /* a number of blocks, and a salt */
    struct uopd_batch batch;
    uint32_t spread; /* of offsets: the less, the more the views overlap */
};

#define CHECK(call) REQUIRE((call) == UOPD_OK, "seed %lu: %s", tester->seed, uopd_error())
#define RANDOM(count) ((uint32_t)(next_random(&tester->state) % (count)))

static struct uopd_view view_of(uint32_t buffer, uint32_t offset, uint32_t size) {
    return (struct uopd_view){buffer, 0, offset * sizeof(uint32_t), size * sizeof(uint32_t)};
}

/* Even inputs lie in first halves, and odd ones in second. */
static struct uopd_view random_view(struct tester *tester, uint32_t half, uint32_t size) {
    bool input = tester->batch.input_count && RANDOM(3) == 0;
    uint32_t offset = RANDOM(MIN(tester->spread, (input ? INPUT_SIZE : HALF) - size + 1));
    if (!input) return view_of(tester->buffers[RANDOM(NAMED_BUFFERS)], half * HALF + offset, size);
    struct uopd_view view = view_of(0, offset, size);
    view.input = 2 * RANDOM(INPUTS / 2) + half;
    return view;
}

static void add_call(struct tester *tester, uint32_t rarity_of_large) {
    struct uopd_batch *batch = &tester->batch;
    enum kind kind = tester->kinds[batch->call_count] = RANDOM(COPY + 1);
    uint32_t class = RANDOM(rarity_of_large) ? RANDOM(2) : 2, half = RANDOM(2);
    uint32_t size = kind == COPY ? RANDOM(4 * sizes[class]) : sizes[class];
    tester->views[batch->view_count++] =
        random_view(tester, half, kind == COPY ? size : size + SKIPPED);
    tester->views[batch->view_count++] = random_view(tester, !half, size);
    struct uopd_call *call = &tester->calls[batch->call_count++];
    *call = (struct uopd_call){.view_count = 2};
    if (kind == COPY) return;
    call->program = tester->programs[kind][class];
    call->scalar_count = 2;
    bool varies = batch->variable_count && RANDOM(2);
    tester->scalars[batch->scalar_count++] = (struct uopd_scalar){
        RANDOM(4) ? size / THREADS : RANDOM(size / THREADS + 1), varies && class == 2};
    tester->scalars[batch->scalar_count++] = (struct uopd_scalar){RANDOM(1000), varies ? 2 : 0};
}

static void make_batch(struct tester *tester, bool stored, uint32_t calls) {
    tester->batch = (struct uopd_batch){.calls = tester->calls,
                                        .views = tester->views,
                                        .scalars = tester->scalars,
                                        .input_count = stored ? INPUTS : 0,
                                        .variable_count = stored ? COUNT_OF(tester->variables) : 0};
    tester->spread = 16 << RANDOM(10);
    while (tester->batch.call_count < calls) add_call(tester, calls == MOST_CALLS ? 200 : 3);
}

/* Half of the time each input gets a buffer to itself, and an earlier plan may then hold. */
static void move_inputs(struct tester *tester) {
    bool apart = RANDOM(2);
    for (uint32_t i = 0, turn = RANDOM(INPUTS); i < INPUTS; i++) {
        uint32_t buffer = apart ? NAMED_BUFFERS + (i + turn) % INPUTS : RANDOM(NAMED_BUFFERS + 1);
        uint32_t offset = RANDOM(MIN(tester->spread, HALF - INPUT_SIZE));
        tester->inputs[i] = view_of(tester->buffers[buffer], i % 2 * HALF + offset, INPUT_SIZE);
    }
}

static uint32_t *elements_of(struct tester *tester, struct uopd_view view) {
    struct uopd_view base = view.buffer ? view_of(view.buffer, 0, 0) : tester->inputs[view.input];
    unsigned buffer = 0;
    while (tester->buffers[buffer] != base.buffer) buffer++;
    return tester->memory[buffer] + (base.offset + view.offset) / sizeof(uint32_t);
}

static uint32_t value_of(const struct tester *tester, const struct uopd_scalar *scalar) {
    return (uint32_t)(scalar->variable ? tester->variables[scalar->variable - 1] : scalar->value);
}

static void run_on_host(struct tester *tester) {
    const struct uopd_scalar *scalar = tester->scalars;
    for (size_t call = 0; call < tester->batch.call_count; call++) {
        const struct uopd_view *views = &tester->views[2 * call];
        uint32_t *out = elements_of(tester, views[0]), *in = elements_of(tester, views[1]);
        enum kind kind = tester->kinds[call];
        if (kind == COPY) {
            memcpy(out, in, views[1].size);
            continue;
        }
        uint32_t count = value_of(tester, scalar++) * THREADS, salt = value_of(tester, scalar++);
        uint32_t size = (uint32_t)(views[1].size / sizeof *in);
        out += SKIPPED;
        for (uint32_t i = 0; i < count; i++)
            out[i] = kind == MIX      ? out[i] * 5 + in[i] + salt
                     : kind == GATHER ? (in[in[i] % size] + i) ^ salt
                                      : in[i ^ (THREADS - 1)] + in[i] + salt;
    }
}

static void write_some(struct tester *tester, struct uopd_view view) {
    uint32_t *elements = elements_of(tester, view);
    if (!view.buffer) {
        view.offset += tester->inputs[view.input].offset;
        view.buffer = tester->inputs[view.input].buffer;
    }
    fill_random(elements, view.size, next_random(&tester->state));
    CHECK(uopd_write(tester->session, &view, elements));
}

static void compare(struct tester *tester) {
    for (unsigned i = 0; i < BUFFERS; i++) {
        struct uopd_view whole = view_of(tester->buffers[i], 0, 2 * HALF);
        CHECK(uopd_read(tester->session, &whole, tester->found));
        REQUIRE(memcmp(tester->found, tester->memory[i], whole.size) == 0,
                "seed %lu: buffer %u differs from the host's", tester->seed, i);
    }
}

/* Nothing waits for the device until the end, so runs and writes follow each other closely. */
static void try_seed(struct tester *tester) {
    bool long_one = tester->seed % 16 == 0;
    uint32_t batch;
    tester->state = tester->seed;
    make_batch(tester, false, RANDOM(24));
    CHECK(uopd_run(tester->session, &tester->batch, NULL));
    run_on_host(tester);
    make_batch(tester, true, long_one ? MOST_CALLS : RANDOM(24));
    CHECK(uopd_batch_create(tester->session, &tester->batch, &batch));
    for (unsigned replay = 0; replay < (long_one ? 2 : REPLAYS); replay++) {
        struct uopd_arguments arguments = {tester->inputs, tester->variables, INPUTS, 2};
        if (!replay || RANDOM(4)) move_inputs(tester);
        tester->variables[0] = RANDOM(sizes[2] / THREADS + 1);
        tester->variables[1] = RANDOM(1000);
        if (RANDOM(2)) write_some(tester, random_view(tester, 0, RANDOM(2) ? 32 : INPUT_SIZE));
        CHECK(uopd_batch_run(tester->session, batch, &arguments, NULL));
        run_on_host(tester);
    }
    CHECK(uopd_batch_destroy(tester->session, batch));
    compare(tester);
}

static void *run_session(void *argument) {
    struct tester *tester = argument;
    CHECK(uopd_connect(tester->socket, &tester->session));
    for (unsigned i = 0; i < BUFFERS; i++) {
        CHECK(uopd_buffer_create(tester->session, sizeof *tester->memory, &tester->buffers[i]));
        write_some(tester, view_of(tester->buffers[i], 0, 2 * HALF));
    }
    for (enum kind kind = 0; kind < COPY; kind++)
        for (unsigned i = 0; i < COUNT_OF(sizes); i++) {
            char text[1024];
            snprintf(text, sizeof text, prologue, sizes[i] + SKIPPED, sizes[i], sizes[i],
                     sizes[i] / THREADS, bodies[kind]);
            CHECK(uopd_program_create(tester->session, text, &tester->programs[kind][i]));
        }
    for (; tester->seed < tester->end_seed; tester->seed += SESSIONS) try_seed(tester);
    uopd_disconnect(tester->session);
    return NULL;
}

static void run_daemon(struct settings settings, uint64_t first_seed, uint64_t count) {
    static struct tester testers[SESSIONS];
    pthread_t threads[SESSIONS];
    const char *socket = inner_daemon_start(settings);
    REQUIRE(socket, "the daemon did not start");
    for (unsigned i = 0; i < SESSIONS; i++) {
        testers[i].socket = socket;
        testers[i].seed = first_seed + i, testers[i].end_seed = first_seed + count;
        REQUIRE(pthread_create(&threads[i], NULL, run_session, &testers[i]) == 0, "no thread");
    }
    for (unsigned i = 0; i < SESSIONS; i++) pthread_join(threads[i], NULL);
    REQUIRE(inner_daemon_stop(), "the daemon did not drain");
}

int main(int argc, char **argv) {
    struct campaign asked = parse_arguments(argc, argv);
    static const uint64_t workgroups[] = {1, 3, 0};
    for (size_t i = 0; i < COUNT_OF(workgroups); i++) {
        asked.settings.workgroups = workgroups[i];
        run_daemon(asked.settings, asked.first_seed, asked.count);
    }
    printf("%s, %s: %lu seeds agree on 1, 3 and all workgroups\n", argv[1], argv[2], asked.count);
    return 0;
}

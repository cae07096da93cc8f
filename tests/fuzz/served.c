/* random-served DEVICE TIER FIRST_SEED COUNT
 *
 * Sends that many generated programs through a daemon, on any device. Those that have one right
 * result must give the reference's, bit for bit. It goes on after one that differs. */
#include <string.h>

#include "tests/daemon/inner_daemon.h"
#include "tests/fuzz/campaign.h"
#include "tests/fuzz/trial.h"

#define CHECK(call) REQUIRE((call) == UOPD_OK, "%s", uopd_error())

static uint32_t create_program(uopd_session *session, const struct trial *trial) {
    struct program program;
    struct error error;
    REQUIRE(program_decode((struct cursor){trial->wire.data, trial->wire.size}, &program, &error),
            "%s", error.text);
    char *text;
    FILE *file = open_memstream(&text, &(size_t){0});
    print_program(file, &program);
    fclose(file);
    uint32_t id;
    CHECK(uopd_program_create(session, text, &id));
    free(text);
    program_free(&program);
    return id;
}

/* Half of the seeds leave buffers aligned for their elements alone. */
static struct uopd_view create_view(uopd_session *session, const struct trial *trial,
                                    uint32_t buffer) {
    const struct parameter *parameter = &trial->verified->buffers[buffer];
    uint64_t alignment = MAX(parameter->alignment, trial->sent.buffers[buffer].alignment);
    struct uopd_view view = {.offset = trial->seed & 2 ? alignment : 0, .size = parameter->size};
    uint8_t *bytes = malloc(view.size);
    trial_fill(trial, buffer, bytes);
    CHECK(uopd_buffer_create(session, view.offset + view.size, &view.buffer));
    CHECK(uopd_write(session, &view, bytes));
    free(bytes);
    return view;
}

/* Destroys the buffer. */
static bool holds(uopd_session *session, const struct uopd_view *view, const uint8_t *expected) {
    uint8_t *bytes = malloc(view->size);
    CHECK(uopd_read(session, view, bytes));
    CHECK(uopd_buffer_destroy(session, view->buffer));
    bool same = memcmp(bytes, expected, view->size) == 0;
    free(bytes);
    return same;
}

static bool agrees(uopd_session *session, const struct trial *trial) {
    struct uopd_view views[TRIAL_ARGUMENTS];
    struct uopd_scalar scalars[TRIAL_ARGUMENTS];
    struct uopd_call call = {create_program(session, trial), trial->verified->buffer_count,
                             trial->verified->scalar_count, 0};
    for (uint32_t i = 0; i < call.view_count; i++) views[i] = create_view(session, trial, i);
    for (uint32_t i = 0; i < call.scalar_count; i++)
        scalars[i] = (struct uopd_scalar){.value = trial->scalars[i]};
    struct uopd_batch batch = {
        &call, views, scalars, NULL, 1, call.view_count, .scalar_count = call.scalar_count};
    CHECK(uopd_run(session, &batch, NULL));
    enum uopd_status status = uopd_synchronize(session);
    REQUIRE(status == UOPD_OK || status == UOPD_FAULT, "%s", uopd_error());
    bool same = (status == UOPD_FAULT) == trial->faults;
    for (uint32_t i = 0; i < call.view_count; i++)
        same &= holds(session, &views[i], trial->expected[i]);
    CHECK(uopd_program_destroy(session, call.program));
    return same;
}

int main(int argc, char **argv) {
    struct campaign asked = parse_arguments(argc, argv);
    const char *socket = inner_daemon_start(asked.settings);
    REQUIRE(socket, "the daemon did not start");
    uopd_session *session;
    CHECK(uopd_connect(socket, &session));
    uint64_t seed = asked.first_seed, differing = 0;
    name_seed_on_crash(&seed);
    for (uint64_t tried = 0; tried < asked.count; seed++) {
        char choices[TRIAL_CHOICES];
        struct trial trial;
        if (trial_open(&trial, &trial_cpu, fill_random(choices, sizeof choices, seed), true) &&
            trial.grid.blocks && trial_run_reference(&trial) && !trial.unspecified) {
            tried++;
            if (!agrees(session, &trial)) differing++, printf("seed %lu differs\n", seed);
        }
        trial_close(&trial);
    }
    uopd_disconnect(session);
    printf("%s, %s: %lu of %lu programs agree\n", argv[1], argv[2], asked.count - differing,
           asked.count);
    return !inner_daemon_stop() || differing;
}

#include "daemon/cli/progress.h"

#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "protocol/base/clock.h"
#include "protocol/client/dial.h"

enum { LEAST_SIZE_WITH_PROGRESS = 64 << 20, BAR_WIDTH = 30 };
#define LONG_WAIT (3 * SECOND)
#define CHECK_GAP (300 * MILLISECOND) /* the checks within one wait come closer than this */

static const char *watched_socket;

static void draw_bar(uint64_t done, uint64_t total) {
    static const char full[BAR_WIDTH + 1] = "##############################";
    if (total < LEAST_SIZE_WITH_PROGRESS) return;
    fprintf(stderr, "\rloading weights [%-*.*s] %lu of %lu MiB%s", BAR_WIDTH,
            (int)(done * BAR_WIDTH / total), full, done >> 20, total >> 20,
            done == total ? "\n" : "");
}

static json_int_t jobs_of_compiler(void) {
    uopd_session *session = NULL;
    struct error ignored;
    char *text = NULL;
    bool ok = session_connect(watched_socket, FRAME_ONLOOKER, &session, &ignored) &&
              uopd_status_json(session, &text) == UOPD_OK;
    json_t *status = ok ? json_loads(text, 0, NULL) : NULL;
    json_int_t jobs = json_integer_value(json_object_get(status, "compiling"));
    json_decref(status);
    free(text);
    uopd_disconnect(session);
    return jobs;
}

/* The library calls this again and again during a wait. */
static int tell_of_compiling(void) {
    static uint64_t quiet_since, checked_at;
    if (clock_ns() > checked_at + CHECK_GAP) {
        quiet_since = clock_ns();
    } else if (clock_ns() > quiet_since + LONG_WAIT) {
        json_int_t jobs = jobs_of_compiler();
        if (jobs)
            fprintf(stderr, "uopd: waiting for the daemon's compiler, which has %lld jobs left\n",
                    jobs);
        quiet_since = clock_ns();
    }
    checked_at = clock_ns();
    return 0;
}

load_progress *progress_start(const char *socket) {
    if (!isatty(STDERR_FILENO)) return NULL;
    watched_socket = socket;
    uopd_set_interrupt_check(tell_of_compiling);
    return draw_bar;
}

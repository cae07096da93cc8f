/* `uopd trace`: records what a running daemon's worker does, for Perfetto, and sums it up. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "protocol/base/files.h"
#include "protocol/client/dial.h"
#include "protocol/client/exchange.h"

enum { MAX_SECONDS = 600, MOST_ROWS = 40 };

static const char usage[] =
    "usage: uopd trace FILE.json [OPTION]...\n\n"
    "Records each workgroup's work and waits as a timeline that ui.perfetto.dev opens,\n"
    "and prints a summary by program. Run it while clients are at work.\n\n"
    "  --seconds N    record for this long (1), or until about 100,000 runs are held\n"
    "  --socket PATH  trace this daemon ($UOPD_SOCKET)\n";

static const struct option options[] = {
    {"seconds", required_argument, NULL, 't'},
    {"socket", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

/* Times are in microseconds, summed over workgroups. */
struct row {
    const char *program;
    uint64_t runs;
    double running, waiting;
};

static int by_program(const void *left, const void *right) {
    return strcmp(((const struct row *)left)->program, ((const struct row *)right)->program);
}

static int by_falling_time(const void *left, const void *right) {
    double a = ((const struct row *)left)->running, b = ((const struct row *)right)->running;
    return (a < b) - (a > b);
}

/* Makes a row of each complete event, and returns how many there are. */
static size_t collect(json_t *events, struct row *rows) {
    size_t count = 0, index;
    json_t *event;
    json_array_foreach (events, index, event) {
        const char *phase, *category, *program;
        double time;
        if (json_unpack(event, "{ss ss ss sF}", "ph", &phase, "cat", &category, "name", &program,
                        "dur", &time) != 0 ||
            strcmp(phase, "X") != 0)
            continue;
        bool ran = strcmp(category, "run") == 0;
        rows[count++] = (struct row){program, ran, ran ? time : 0, ran ? 0 : time};
    }
    return count;
}

/* Leaves one row for each program, the busiest first, and returns how many. */
static size_t merge(struct row *rows, size_t count) {
    size_t last = 0;
    qsort(rows, count, sizeof *rows, by_program);
    for (size_t i = 1; i < count; i++) {
        if (by_program(&rows[last], &rows[i]) != 0) {
            rows[++last] = rows[i];
            continue;
        }
        rows[last].runs += rows[i].runs;
        rows[last].running += rows[i].running;
        rows[last].waiting += rows[i].waiting;
    }
    count = MIN(count, last + 1);
    qsort(rows, count, sizeof *rows, by_falling_time);
    return count;
}

static void print_rows(const struct row *rows, size_t count) {
    if (!count) {
        puts("nothing ran while the trace was recorded");
        return;
    }
    double total = 0;
    for (size_t i = 0; i < count; i++) total += rows[i].running;
    printf("%-36s %9s %12s %6s %10s %12s\n", "PROGRAM", "RUNS", "RUNNING us", "SHARE", "MEAN us",
           "WAITING us");
    for (const struct row *row = rows; row < rows + MIN(count, MOST_ROWS); row++)
        printf("%-36s %9lu %12.1f %5.1f%% %10.2f %12.1f\n", row->program, row->runs, row->running,
               total > 0 ? 100 * row->running / total : 0, row->running / (double)MAX(row->runs, 1),
               row->waiting);
    if (count > MOST_ROWS) printf("and %zu more programs\n", count - MOST_ROWS);
    puts("A run is one workgroup's part of a work item; times are summed over workgroups.");
}

static bool summarise(const struct bytes *text, struct error *error) {
    json_error_t problem;
    json_t *trace = json_loadb(text->data, text->size, 0, &problem);
    if (!trace) return fail(error, UOPD_DEVICE, "the daemon's trace is not JSON: %s", problem.text);
    json_t *events = json_object_get(trace, "traceEvents");
    struct row *rows = calloc(json_array_size(events) + 1, sizeof *rows);
    bool ok = rows || fail_memory(error);
    if (ok) print_rows(rows, merge(rows, collect(events, rows)));
    if (json_is_true(json_object_get(json_object_get(trace, "otherData"), "full")))
        puts("The trace filled up, and so ended early.");
    free(rows);
    json_decref(trace);
    return ok;
}

static void keep_text(void *text, const char *piece, size_t size) {
    bytes_append(text, piece, size);
}

static bool record(const char *socket, double seconds, struct bytes *text, struct error *error) {
    struct sockaddr_un address;
    uopd_session *session = NULL;
    bool ok = dial_find(socket, &address, error) &&
              succeeded(uopd_connect(address.sun_path, &session), error) &&
              succeeded(uopd_trace(session, (uint64_t)(seconds * 1000), keep_text, text), error);
    uopd_disconnect(session);
    return ok && (!text->failed || fail_memory(error));
}

static bool trace(const char *path, const char *socket, double seconds, struct error *error) {
    struct bytes text = {0};
    struct draft draft;
    bool ok = (draft_open(&draft, path, error) || fail_at(error, "%s", path)) &&
              record(socket, seconds, &text, error) &&
              ((draft_write(&draft, text.data, text.size, error) && draft_sync(&draft, error) &&
                draft_commit(&draft, error)) ||
               fail_at(error, "%s", path)) &&
              summarise(&text, error);
    draft_close(&draft);
    bytes_free(&text);
    return ok;
}

int command_trace(int argc, char **argv) {
    const char *socket = NULL;
    char *rest = "";
    double seconds = 1;
    for (int option; (option = options_next(argc, argv, options, 1)) != -1;) {
        switch (option) {
        case 't': seconds = strtod(optarg, &rest); break;
        case 's': socket = optarg; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    if (*rest || !(seconds >= 0.001 && seconds <= MAX_SECONDS)) {
        log_error("--seconds takes a number from 0.001 to %d", MAX_SECONDS);
        return EXIT_USAGE;
    }
    if (optind == argc) {
        log_error("name a file to write; see `uopd trace --help`");
        return EXIT_USAGE;
    }
    struct error error;
    if (trace(argv[optind], socket, seconds, &error)) return EXIT_SUCCESS;
    log_error("%s", error.text);
    return EXIT_FAILURE;
}

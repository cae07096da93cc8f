#include "daemon/cli/trace_summary.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROWS = 40 };

/* Totals over a program's calls. Times are in microseconds. */
struct row {
    const char *program;
    double calls, native_calls, bytes, operations, floor, time;
};

/* Where a run starts or ends. */
struct edge {
    double at;
    bool starts;
    struct row *row;
};

static double number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static const char *string(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double lost(const struct row *row) {
    return fmax(row->time - row->floor, 0);
}

static int by_program(const void *left, const void *right) {
    return strcmp(((const struct row *)left)->program, ((const struct row *)right)->program);
}

static int by_falling_loss(const void *left, const void *right) {
    double a = lost(left), b = lost(right);
    return (a < b) - (a > b);
}

static int by_moment(const void *left, const void *right) {
    double a = ((const struct edge *)left)->at, b = ((const struct edge *)right)->at;
    return (a > b) - (a < b);
}

/* A program is listed once for each tier. Makes one row of it, and returns how many there are. */
static size_t collect_rows(json_t *programs, struct row *rows) {
    size_t count = 0, index;
    json_t *program;
    json_array_foreach (programs, index, program) {
        rows[count] = (struct row){.program = string(program, "name")};
        struct row *row = rows;
        while (by_program(row, &rows[count]) != 0) row++;
        count += row == &rows[count];
        double calls = number(program, "calls");
        row->calls += calls;
        row->native_calls += number(program, "native_calls");
        row->bytes += calls * number(program, "bytes");
        row->operations += calls * number(program, "operations");
        row->floor += calls * number(program, "floor_us");
    }
    qsort(rows, count, sizeof *rows, by_program);
    return count;
}

static size_t collect_edges(json_t *events, struct row *rows, size_t row_count,
                            struct edge *edges) {
    size_t count = 0, index;
    json_t *event;
    json_array_foreach (events, index, event) {
        struct row key = {.program = string(event, "name")};
        struct row *row = bsearch(&key, rows, row_count, sizeof *rows, by_program);
        if (row && strcmp(string(event, "cat"), "native") == 0) row->time += number(event, "dur");
        if (!row || strcmp(string(event, "cat"), "run") != 0) continue;
        edges[count++] = (struct edge){number(event, "ts"), true, row};
        edges[count++] = (struct edge){number(event, "ts") + number(event, "dur"), false, row};
    }
    qsort(edges, count, sizeof *edges, by_moment);
    return count;
}

/* `share` is what a run that had always been there would have got, so each gets a difference. */
static void divide_time(const struct edge *edges, size_t count) {
    double share = 0, running = 0;
    for (const struct edge *edge = edges; edge < edges + count; edge++) {
        if (running > 0) share += (edge->at - edge[-1].at) / running;
        edge->row->time += edge->starts ? -share : share;
        running += edge->starts ? 1 : -1;
    }
}

/* The shim names a program KERNEL__SCHEDULE. Returns the first part's length. */
static int split_name(const char *program, const char **schedule) {
    const char *middle = strstr(program, "__");
    *schedule = middle ? middle + 2 : "";
    return (int)(middle ? (size_t)(middle - program) : strlen(program));
}

static void print_json(const struct row *rows, size_t count) {
    putchar('[');
    for (const struct row *row = rows; row < rows + count; row++) {
        const char *schedule;
        int length = split_name(row->program, &schedule);
        printf("%s\n{\"program\": \"%.*s\", \"schedule\": \"%s\", \"calls\": %.2f, "
               "\"native_calls\": %.2f, \"us\": %.3f, \"floor_us\": %.3f, \"bytes\": %.0f, "
               "\"operations\": %.0f}",
               row > rows ? "," : "", length, row->program, schedule, row->calls, row->native_calls,
               row->time / row->calls, row->floor / row->calls, row->bytes / row->calls,
               row->operations / row->calls);
    }
    puts("]");
}

static void print_table(const struct row *rows, size_t count) {
    double busy = 0, all_lost = 0;
    for (size_t i = 0; i < count; i++) busy += rows[i].time, all_lost += lost(&rows[i]);
    printf("%-36s %7s %9s %9s %6s %8s %8s  %s\n", "PROGRAM", "CALLS", "us", "FLOOR us", "LOST",
           "GB/s", "GFLOP/s", "SCHEDULE");
    for (const struct row *row = rows; row < rows + MIN(count, MOST_ROWS); row++) {
        const char *schedule;
        int length = split_name(row->program, &schedule);
        double nanoseconds = fmax(row->time * 1e3, 1);
        printf("%-36.*s %7.0f %9.2f %9.2f %5.1f%% %8.0f %8.0f  %s%s\n", length, row->program,
               row->calls, row->time / row->calls, row->floor / row->calls,
               100 * lost(row) / fmax(busy, 1e-3), row->bytes / nanoseconds,
               row->operations / nanoseconds, *schedule ? schedule : "-",
               2 * row->native_calls > row->calls ? " (native)" : "");
    }
    if (count > MOST_ROWS) printf("and %zu more programs\n", count - MOST_ROWS);
    printf("Times are a call's. LOST is a program's time above its floor, as a share of the %.0f "
           "us\nfor which the device was busy; all together lose %.0f%%.\n",
           busy, 100 * all_lost / fmax(busy, 1e-3));
}

bool trace_summarise(const struct bytes *text, bool as_json, struct error *error) {
    json_error_t problem;
    json_t *trace = json_loadb(text->data, text->size, 0, &problem);
    if (!trace) return fail(error, UOPD_DEVICE, "the daemon's trace is not JSON: %s", problem.text);
    json_t *events = json_object_get(trace, "traceEvents");
    json_t *programs = json_object_get(trace, "programs");
    struct row *rows = calloc(json_array_size(programs) + 1, sizeof *rows);
    struct edge *edges = calloc(2 * json_array_size(events) + 1, sizeof *edges);
    bool ok = (rows && edges) || fail_memory(error);
    if (ok) {
        size_t count = collect_rows(programs, rows);
        divide_time(edges, collect_edges(events, rows, count, edges));
        qsort(rows, count, sizeof *rows, by_falling_loss);
        if (as_json)
            print_json(rows, count);
        else if (count)
            print_table(rows, count);
        else
            puts("nothing ran while the trace was recorded");
    }
    if (!as_json && json_is_true(json_object_get(json_object_get(trace, "otherData"), "full")))
        puts("The trace filled up, and so ended early.");
    free(edges);
    free(rows);
    json_decref(trace);
    return ok;
}

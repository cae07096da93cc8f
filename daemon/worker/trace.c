#include "daemon/worker/trace.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/clock.h"

enum { NAMES = 1 << 13, PIECE_BYTES = 64 << 10, MAX_MILLISECONDS = 600000 };
enum { ENOUGH_EVENTS = 100000 }; /* about 20 MB of text, which a viewer still opens at once */

/* A hash table from an item's code to its program's name. */
struct trace_name {
    uint64_t code;
    char text[PROGRAM_NAME_SIZE];
};

static size_t logs_size(const struct device *device) {
    return device->info.workgroups * sizeof(struct trace_log);
}

/* Where the code's name is or would go, or NULL if the table is too full. */
static struct trace_name *name_of_code(const struct trace *trace, uint64_t code) {
    for (uint64_t probe = 0, hash = hash_bytes(&code, sizeof code); probe < 16; probe++) {
        struct trace_name *name = &trace->names[(hash + probe) % NAMES];
        if (!name->text[0] || name->code == code) return name;
    }
    return NULL;
}

void trace_note(struct trace *trace, const char *name, struct item *item) {
    item->flags |= ITEM_TRACED;
    struct trace_name *entry = name_of_code(trace, item->code);
    if (!entry || entry->text[0]) return;
    entry->code = item->code;
    snprintf(entry->text, sizeof entry->text, "%s", name);
}

/* Both chores run while the worker is parked, so that the next launch sees the change. */
static void switch_logs(struct chore *chore) {
    struct trace *trace = CONTAINER_OF(chore, struct trace, chore);
    struct device *device = chore->resident->device;
    chore->resident->launch.trace_logs = 0;
    if (!trace->opening) return;
    if (!trace->logs && !device->driver->allocate(device, logs_size(device), (void **)&trace->logs,
                                                  &trace->address, &trace->error))
        return;
    for (uint32_t seat = 0; seat < device->info.workgroups; seat++) trace->logs[seat].count = 0;
    chore->resident->launch.trace_logs = trace->address;
}

static void on_switched(struct chore *chore) {
    CONTAINER_OF(chore, struct trace, chore)->pending = false;
}

static void start_switch(struct trace *trace, bool opening) {
    trace->stage = opening ? TRACE_OPENING : TRACE_CLOSING;
    trace->opening = opening;
    trace->pending = true;
    trace->chore = (struct chore){.work = switch_logs, .done = on_switched, .parked = true};
    resident_add_chore(trace->resident, &trace->chore);
}

bool trace_start(struct trace *trace, uint64_t milliseconds, struct error *error) {
    if (milliseconds > MAX_MILLISECONDS)
        return fail(error, UOPD_INVALID, "a trace needs a length, of at most %d ms",
                    MAX_MILLISECONDS);
    if (trace->stage != TRACE_IDLE || trace->pending)
        return fail(error, UOPD_LIMIT, "another trace is being taken");
    if (!(trace->names = calloc(NAMES, sizeof *trace->names))) return fail_memory(error);
    trace->until = milliseconds * MILLISECOND;
    trace->error.status = UOPD_OK;
    trace->seat = trace->event = 0;
    start_switch(trace, true);
    return true;
}

/* Looks seldom, since each look takes the counts' cache lines away from the worker. */
static bool is_full(struct trace *trace, uint32_t seats, uint64_t now) {
    if (now < trace->looked_at + MILLISECOND) return false;
    trace->looked_at = now;
    uint64_t total = 0;
    for (uint32_t seat = 0; seat < seats; seat++) {
        uint64_t count = __atomic_load_n(&trace->logs[seat].count, __ATOMIC_RELAXED);
        if (count >= TRACE_EVENTS) return true;
        total += count;
    }
    return total >= ENOUGH_EVENTS;
}

static void print_span(const struct trace *trace, struct bytes *text, const char *kind,
                       const char *name, uint64_t start, uint64_t end) {
    bytes_print(text,
                ",\n{\"ph\":\"X\",\"cat\":\"%s\",\"name\":\"%s\",\"pid\":1,\"tid\":%u,\"ts\":%.3f,"
                "\"dur\":%.3f%s}",
                kind, name, trace->seat, (double)(start - trace->origin) / 1e3,
                (double)(end - start) / 1e3, *kind == 'w' ? ",\"cname\":\"grey\"" : "");
}

static void print_opening(struct trace *trace, uint32_t seats, struct bytes *text) {
    trace->origin = UINT64_MAX;
    for (uint32_t seat = 0; seat < seats; seat++)
        if (trace->logs[seat].count)
            trace->origin = MIN(trace->origin, trace->logs[seat].events[0].reached);
    bytes_print(text,
                "{\"displayTimeUnit\":\"ns\",\"otherData\":{\"full\":%s},\"traceEvents\":[\n"
                "{\"ph\":\"M\",\"pid\":1,\"name\":\"process_name\","
                "\"args\":{\"name\":\"workgroups\"}}",
                trace->full ? "true" : "false");
}

/* Returns whether the piece was the last. */
static bool print_piece(struct trace *trace, uint32_t seats, struct bytes *text) {
    if (trace->stage == TRACE_CLOSING) print_opening(trace, seats, text);
    trace->stage = TRACE_PRINTING;
    while (trace->seat < seats && text->size < PIECE_BYTES) {
        const struct trace_log *log = &trace->logs[trace->seat];
        if (trace->event >= log->count) {
            trace->seat++, trace->event = 0;
            continue;
        }
        const struct trace_event *event = &log->events[trace->event++];
        const struct trace_name *name = name_of_code(trace, event->code);
        const char *label = name && name->text[0] ? name->text : "unnamed";
        if (event->started > event->reached)
            print_span(trace, text, "wait", label, event->reached, event->started);
        print_span(trace, text, "run", label, event->started, event->ended);
    }
    if (trace->seat == seats) bytes_print(text, "\n]}\n");
    return trace->seat == seats;
}

enum progress trace_advance(struct trace *trace, uint64_t now, struct bytes *text,
                            struct error *error) {
    uint32_t seats = trace->resident->device->info.workgroups;
    if (trace->pending) return BLOCKED;
    if (trace->error.status != UOPD_OK) return *error = trace->error, FAILED;
    if (trace->stage == TRACE_OPENING) {
        trace->stage = TRACE_RECORDING;
        trace->until += now;
    }
    if (trace->stage == TRACE_RECORDING) {
        trace->full = is_full(trace, seats, now);
        if (trace->full || now >= trace->until) start_switch(trace, false);
        return BLOCKED;
    }
    bool last = print_piece(trace, seats, text);
    return text->failed ? fail_memory(error) : last ? FINISHED : BLOCKED;
}

void trace_stop(struct trace *trace) {
    free(trace->names);
    trace->names = NULL;
    trace->stage = TRACE_IDLE;
}

void trace_close(struct trace *trace) {
    if (!trace->logs) return;
    struct device *device = trace->resident->device;
    device->driver->release(device, logs_size(device), trace->logs, trace->address);
}

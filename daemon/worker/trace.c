#include "daemon/worker/trace.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/worker/floor.h"
#include "protocol/base/clock.h"

enum { PROGRAMS = 1 << 13, PIECE_BYTES = 64 << 10, MAX_MILLISECONDS = 600000 };
enum { ENOUGH_EVENTS = 100000 }; /* about 20 MB of text, which a viewer still opens at once */

/* A hash table, by an item's code. */
struct trace_program {
    uint64_t code;
    char name[PROGRAM_NAME_SIZE];
    struct demand first;          /* of the first call that was noted, */
    double first_blocks;          /* which had so many blocks */
    double noted, blocks, places; /* of all that were */
    double runs, native_calls; /* that are in the trace. A call has a run on each of its places */
};

struct trace_launch {
    const struct trace_program *program;
    uint64_t start, end; /* by the host's clock */
};

static size_t logs_size(const struct device *device) {
    return device->info.workgroups * sizeof(struct trace_log);
}

/* Where the code's program is or would go, or NULL if the table is too full. */
static struct trace_program *program_of_code(const struct trace *trace, uint64_t code) {
    for (uint64_t probe = 0, hash = hash_bytes(&code, sizeof code); probe < 16; probe++) {
        struct trace_program *entry = &trace->programs[(hash + probe) % PROGRAMS];
        if (!entry->name[0] || entry->code == code) return entry;
    }
    return NULL;
}

static struct trace_program *note_call(struct trace *trace, const struct verified *program,
                                       const struct item *item) {
    struct trace_program *entry = item->blocks ? program_of_code(trace, item->code) : NULL;
    if (!entry) return NULL;
    if (!entry->name[0]) {
        const char *name = program->program.name;
        snprintf(entry->name, sizeof entry->name, "%s", name[0] ? name : "unnamed");
        entry->code = item->code;
        entry->first = demand_of_call(program, item->blocks);
        entry->first_blocks = item->blocks;
    }
    entry->noted++, entry->blocks += item->blocks, entry->places += item->places;
    return entry;
}

void trace_note(struct trace *trace, const struct verified *program, struct item *item) {
    item->flags |= ITEM_TRACED;
    note_call(trace, program, item);
}

void trace_note_native(struct trace *trace, const struct verified *program, const struct item *item,
                       uint64_t ns) {
    uint64_t now = clock_ns();
    struct trace_launch launch = {note_call(trace, program, item), now - ns, now};
    if (launch.program && launch.start >= trace->began)
        bytes_append(&trace->launches, &launch, sizeof launch);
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
    if (!(trace->programs = calloc(PROGRAMS, sizeof *trace->programs))) return fail_memory(error);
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
    uint64_t total = trace->launches.size / sizeof(struct trace_launch);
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

/* Native steps are on a track after the workgroups', and only about where they belong in time. */
static void print_launch(struct trace *trace, const struct trace_launch *launch,
                         struct bytes *text) {
    uint64_t shift = trace->origin - trace->began;
    program_of_code(trace, launch->program->code)->native_calls++;
    print_span(trace, text, "native", launch->program->name, launch->start + shift,
               launch->end + shift);
}

static void print_event(struct trace *trace, const struct trace_event *event, struct bytes *text) {
    struct trace_program *program = program_of_code(trace, event->code & ~TRACE_UNFINISHED);
    const char *name = program && program->name[0] ? program->name : "unnamed";
    if (program && !(event->code & TRACE_UNFINISHED)) program->runs++;
    if (event->started > event->reached)
        print_span(trace, text, "wait", name, event->reached, event->started);
    print_span(trace, text, "run", name, event->started, event->ended);
}

/* The figures are those of an average call. */
static void print_closing(const struct trace *trace, struct bytes *text) {
    const char *before = "";
    bytes_print(text, "\n],\"programs\":[");
    for (const struct trace_program *each = trace->programs; each < trace->programs + PROGRAMS;
         each++) {
        if (!each->name[0] || each->runs + each->native_calls == 0) continue;
        double scale = each->blocks / each->noted / each->first_blocks;
        bytes_print(text,
                    "%s\n{\"name\":\"%s\",\"calls\":%.3f,\"native_calls\":%.0f,\"bytes\":%.6g,"
                    "\"operations\":%.6g,\"floor_us\":%.6g}",
                    before, each->name,
                    each->runs * each->noted / each->places + each->native_calls,
                    each->native_calls, scale * each->first.bytes,
                    2 * scale * (each->first.vector + each->first.matrix),
                    scale * floor_of_demand(each->first, &trace->resident->device->figures) / 1e3);
        before = ",";
    }
    bytes_print(text, "\n]}\n");
}

/* Returns whether the piece was the last. */
static bool print_piece(struct trace *trace, uint32_t seats, struct bytes *text) {
    if (trace->stage == TRACE_CLOSING) print_opening(trace, seats, text);
    trace->stage = TRACE_PRINTING;
    const struct trace_launch *launches = (const void *)trace->launches.data;
    while (trace->seat <= seats && text->size < PIECE_BYTES) {
        bool native = trace->seat == seats;
        if (trace->event >=
            (native ? trace->launches.size / sizeof *launches : trace->logs[trace->seat].count))
            trace->seat++, trace->event = 0;
        else if (native)
            print_launch(trace, &launches[trace->event++], text);
        else
            print_event(trace, &trace->logs[trace->seat].events[trace->event++], text);
    }
    if (trace->seat > seats) print_closing(trace, text);
    return trace->seat > seats;
}

enum progress trace_advance(struct trace *trace, uint64_t now, struct bytes *text,
                            struct error *error) {
    uint32_t seats = trace->resident->device->info.workgroups;
    if (trace->pending) return BLOCKED;
    if (trace->error.status != UOPD_OK) return *error = trace->error, FAILED;
    if (trace->stage == TRACE_OPENING) {
        trace->stage = TRACE_RECORDING;
        trace->began = now;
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
    free(trace->programs);
    trace->programs = NULL;
    bytes_free(&trace->launches);
    trace->stage = TRACE_IDLE;
}

void trace_close(struct trace *trace) {
    if (!trace->logs) return;
    struct device *device = trace->resident->device;
    device->driver->release(device, logs_size(device), trace->logs, trace->address);
}

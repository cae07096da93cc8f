#include "daemon/trace.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/service.h"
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

void trace_note(struct session *session, const struct step *step, struct item *item) {
    struct trace *trace = &session->service->trace;
    if (!step->program || !session_may_see(trace->session, session)) return;
    item->flags |= ITEM_TRACED;
    struct trace_name *name = name_of_code(trace, item->code);
    if (!name || name->text[0]) return;
    name->code = item->code;
    memcpy(name->text, step_name(step), sizeof name->text);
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

static void start_switch(struct service *service, bool opening) {
    struct trace *trace = &service->trace;
    trace->stage = opening ? TRACE_OPENING : TRACE_CLOSING;
    trace->opening = opening;
    trace->pending = true;
    trace->recording = false;
    trace->chore = (struct chore){.work = switch_logs, .done = on_switched, .parked = true};
    resident_add_chore(&service->resident, &trace->chore);
}

static bool open_trace(struct session *session, struct cursor body, struct error *error) {
    struct trace *trace = &session->service->trace;
    struct wire_trace request;
    if (!cursor_read(&body, &request, sizeof request) || request.milliseconds > MAX_MILLISECONDS)
        return fail(error, UOPD_INVALID, "a trace needs a length, of at most %d ms",
                    MAX_MILLISECONDS);
    if (trace->session || trace->pending)
        return fail(error, UOPD_LIMIT, "another trace is being taken");
    if (!(trace->names = calloc(NAMES, sizeof *trace->names))) return fail_memory(error);
    trace->session = session;
    trace->until = request.milliseconds * MILLISECOND;
    trace->error.status = UOPD_OK;
    trace->seat = trace->event = 0;
    start_switch(session->service, true);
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

/* Sends the next piece, and returns whether it was the last. */
static bool send_piece(struct session *session, const struct frame *request, struct bytes *text) {
    struct trace *trace = &session->service->trace;
    uint32_t seats = session->owner.device->info.workgroups;
    if (trace->stage == TRACE_CLOSING) print_opening(trace, seats, text);
    trace->stage = TRACE_SENDING;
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
    session_send(session, REPLY_ROUND, request->serial, text->data, text->size);
    return trace->seat == seats;
}

static enum progress advance(struct session *session, const struct frame *request,
                             struct error *error) {
    struct service *service = session->service;
    struct trace *trace = &service->trace;
    if (trace->pending) return BLOCKED;
    if (trace->error.status != UOPD_OK) return *error = trace->error, FAILED;
    if (trace->stage == TRACE_OPENING) {
        trace->stage = TRACE_RECORDING;
        trace->recording = true;
        trace->until += service->now;
    }
    if (trace->stage == TRACE_RECORDING) {
        trace->full = is_full(trace, session->owner.device->info.workgroups, service->now);
        if (trace->full || service->now >= trace->until) start_switch(service, false);
        return BLOCKED;
    }
    if (session_is_backed_up(session)) return BLOCKED;
    struct bytes text = {0};
    enum progress progress = send_piece(session, request, &text) ? FINISHED : BLOCKED;
    if (text.failed) progress = fail_memory(error);
    bytes_free(&text);
    session->eager = true;
    return progress;
}

enum progress trace_serve(struct session *session, const struct frame *request, struct cursor body,
                          struct error *error) {
    if (session->service->trace.session != session && !open_trace(session, body, error))
        return FAILED;
    enum progress progress = advance(session, request, error);
    if (progress == FINISHED) session_answer(session, request, NULL, 0);
    if (progress != BLOCKED) trace_abandon(session);
    return progress;
}

void trace_abandon(struct session *session) {
    struct trace *trace = &session->service->trace;
    if (trace->session != session) return;
    free(trace->names);
    trace->names = NULL;
    trace->session = NULL;
    trace->recording = false;
}

void trace_close(struct trace *trace, struct device *device) {
    if (trace->logs)
        device->driver->release(device, logs_size(device), trace->logs, trace->address);
}

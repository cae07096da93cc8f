/* Whether a step is interpreted or compiled. */
#include "daemon/service.h"
#include "protocol/base/clock.h"

#define QUICKER_THAN_A_COMPILE (40.0 * MILLISECOND)
#define HOT_NS (2 * MILLISECOND) /* spent in the interpreter, over more than one run */
enum { HOT_RUNS = 16, PATIENT_REPLAYS = 2 };

static enum progress upload(struct session *session, struct stored_program *program,
                            struct error *error) {
    struct owner *owner = &session->owner;
    if (!program->code.slab) {
        enum progress progress =
            pool_take(owner->pool, program->bytecode.size, &owner->growth, &program->code, error);
        if (progress != FINISHED) return progress;
    }
    while (program->uploaded < program->bytecode.size) {
        uint32_t size = (uint32_t)MIN(program->bytecode.size - program->uploaded, WIRE_MAX_DATA);
        if (!transfer_in(session, program->code.address + program->uploaded,
                         program->bytecode.data + program->uploaded, size, NULL))
            return BLOCKED;
        program->uploaded += size;
    }
    return FINISHED;
}

static struct kernel *pin_kernel(struct step *step) {
    struct kernel **pinned = &step->pinned[step->misaligned];
    if (!*pinned && (*pinned = stored_program_kernel(step->program, step->misaligned)))
        (*pinned)->pins++;
    return *pinned;
}

/* A batch that is replayed again and again is worth waiting for. */
static bool insists(const struct session *session, const struct step *step) {
    return session->service->settings->tier == TIER_COMPILE ||
           (session->run.request.flags & FRAME_TIMED) ||
           session->run.batch->runs > PATIENT_REPLAYS ||
           step->ns[TIER_INTERPRETED] > QUICKER_THAN_A_COMPILE;
}

static bool is_hot(const struct session *session, const struct step *step) {
    const struct stored_program *program = step->program;
    return session->run.request.type != REQUEST_RUN || program->runs >= HOT_RUNS ||
           (program->runs && program->interpreted_ns > HOT_NS);
}

static enum progress prepare_step(struct session *session, struct step *step, struct error *error) {
    struct stored_program *program = step->program;
    if (session->service->settings->tier == TIER_INTERPRET && stored_program_translate(program))
        return upload(session, program, error);
    struct kernel *kernel = pin_kernel(step);
    if (!kernel) return fail_memory(error);
    bool must = insists(session, step) || !stored_program_translate(program);
    if (must || is_hot(session, step) || kernel->state == KERNEL_COMPILED) {
        kernel_want(kernel, session->owner.account->limits.compile_seconds, must);
        native_prepare(session, step);
    }
    if (kernel->state == KERNEL_READY) return FINISHED;
    if (must && kernel->state != KERNEL_FAILED) return BLOCKED;
    if (stored_program_translate(program)) return upload(session, program, error);
    if (!kernel->error) return fail_memory(error);
    *error = *kernel->error;
    return fail_at(error, "cannot compile it");
}

enum progress tiers_prepare(struct session *session, struct error *error) {
    struct batch *batch = session->run.batch;
    enum progress whole = FINISHED;
    for (struct step *step = batch->steps; step < batch->steps + batch->step_count; step++) {
        if (!step->program || ready_kernel(step)) continue;
        enum progress progress = prepare_step(session, step, error);
        if (progress == FAILED) return fail_at(error, "call %u (%s)", step->call, step_name(step));
        if (progress == BLOCKED) whole = BLOCKED; /* go on, so that all compile side by side */
    }
    return whole;
}

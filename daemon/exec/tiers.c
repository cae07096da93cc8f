#include "daemon/exec/tiers.h"

#include "daemon/exec/native.h"
#include "protocol/base/clock.h"

#define QUICKER_THAN_A_COMPILE (40.0 * MILLISECOND)
#define HOT_NS (2 * MILLISECOND) /* spent in the interpreter, over more than one run */
enum { HOT_RUNS = 16, UPLOAD_BYTES = STAGING_BYTES / 4 };

static void on_uploaded(void *program, const struct operation *operation, uint64_t time) {
    (void)operation, (void)time;
    ((struct stored_program *)program)->landed = true;
}

/* Streams do not wait for each other, so until one's copy has landed another makes its own. */
static enum progress upload(struct stream *stream, struct stored_program *program,
                            struct error *error) {
    if (!program->code.slab) {
        enum progress progress = pool_take(&stream->engine->pool, program->bytecode.size, 0,
                                           &stream->owner->growth, &program->code, error);
        if (progress != FINISHED) return progress;
    }
    if (!program->landed && program->uploader != stream->id)
        program->uploader = stream->id, program->uploaded = 0;
    while (!program->landed && program->uploaded < program->bytecode.size) {
        uint32_t size = (uint32_t)MIN(program->bytecode.size - program->uploaded, UPLOAD_BYTES);
        if (!stream_write(stream, program->code.address + program->uploaded,
                          program->bytecode.data + program->uploaded, size, NULL))
            return BLOCKED;
        if ((program->uploaded += size) == program->bytecode.size)
            stream_push(stream, (struct operation){.on_done = on_uploaded,
                                                   .context = program,
                                                   .object = object_hold(program)});
    }
    return FINISHED;
}

static bool is_hot(const struct stored_program *program) {
    return program->runs >= HOT_RUNS || (program->runs && program->interpreted_ns > HOT_NS);
}

static bool is_too_large(struct stored_program *program, double interpreted_ns) {
    return interpreted_ns > QUICKER_THAN_A_COMPILE || !stored_program_translate(program);
}

void tiers_anticipate(struct stream *stream, struct stored_program *program) {
    const struct engine *engine = stream->engine;
    uint32_t share = DIVIDE_UP(most_blocks_of(&program->verified), engine->device.info.workgroups);
    double ns = cost_of_blocks(&engine->device.target, &program->verified, TIER_INTERPRETED, share);
    if (engine->tier == TIER_INTERPRET) return;
    bool must = is_too_large(program, ns);
    if (!must && !cost_favours_compiling_ahead(&engine->device, ns)) return;
    struct kernel *kernel = native_stands_in(engine, program)
                                ? stored_program_native(program, false)
                                : stored_program_kernel(program, false);
    if (kernel) kernel_want(kernel, stream->owner->limits->compile_seconds, must);
}

/* FAILED if the step must wait for a link after all. One that comes again joins a generation. */
static enum progress prepare_native(struct stream *stream, const struct binding *binding,
                                    const struct step *step, enum demand demand) {
    struct stored_program *program = step->call->program;
    bool misaligned = binding_shape(binding, step->call)->misaligned;
    uint64_t seconds = stream->owner->limits->compile_seconds;
    struct kernel *native = stored_program_native(program, misaligned);
    if (!native || native->state == KERNEL_FAILED ||
        !binding_shape(binding, step->call)->grid.blocks)
        return FAILED;
    kernel_want(native, seconds, true);
    if (native->state != KERNEL_READY) return BLOCKED;
    if (demand == DEMAND_SOON || program->runs)
        kernel_want(program->kernels[misaligned], seconds, false);
    stream->needs_share = true; /* a launch cannot be undone */
    return FINISHED;
}

static enum progress prepare_step(struct stream *stream, const struct binding *binding,
                                  const struct step *step, enum demand demand,
                                  struct error *error) {
    struct stored_program *program = step->call->program;
    enum tier_policy policy = stream->engine->tier;
    if (policy == TIER_INTERPRET && stored_program_translate(program))
        return upload(stream, program, error);
    struct kernel *kernel =
        stored_program_kernel(program, binding_shape(binding, step->call)->misaligned);
    if (!kernel) return fail_memory(error);
    bool must = policy == TIER_COMPILE || demand == DEMAND_NOW;
    if (!must && (must = is_too_large(program, step->ns[TIER_INTERPRETED])) &&
        kernel->state != KERNEL_COMPILED && native_stands_in(stream->engine, program)) {
        enum progress progress = prepare_native(stream, binding, step, demand);
        if (progress != FAILED) return progress;
    }
    if (must || demand == DEMAND_SOON || is_hot(program) || kernel->state == KERNEL_COMPILED) {
        kernel_want(kernel, stream->owner->limits->compile_seconds, must);
        native_prepare(stream, binding, step);
    }
    if (kernel->state == KERNEL_READY) return FINISHED;
    if (must && kernel->state != KERNEL_FAILED) return BLOCKED;
    if (kernel->state == KERNEL_FAILED && kernel->error && !stream->uncompiled.status)
        stream->uncompiled = *kernel->error;
    if (stored_program_translate(program)) return upload(stream, program, error);
    if (!kernel->error) return fail_memory(error);
    *error = *kernel->error;
    return fail_at(error, "cannot compile it");
}

/* The first pass goes past steps that must wait, so that all compile side by side. Later ones stop
 * at the first, so that waiting for n kernels takes n steps and not n * n. */
enum progress tiers_prepare(struct preparation *preparation, struct stream *stream,
                            struct binding *binding, enum demand demand, struct error *error) {
    struct plan *plan = binding_plan(binding);
    enum progress progress = plan_prepare(plan, error);
    if (progress != FINISHED || binding->compiled) return progress;
    uint32_t count = plan->batch->call_count, compiled = 0;
    bool asked = preparation->asked;
    preparation->asked = true;
    for (uint32_t i = preparation->ready; i < count; i++) {
        const struct step *step = &plan->steps[i];
        bool done = !step->call->program || ready_kernel(binding, step->call);
        progress = done ? FINISHED : prepare_step(stream, binding, step, demand, error);
        if (progress == FAILED) return batch_fail_at(plan->batch, step->call, error);
        if (progress == BLOCKED && asked) break;
        preparation->ready += progress == FINISHED && preparation->ready == i;
        compiled += done;
    }
    binding->compiled = compiled == count;
    return preparation->ready == count ? FINISHED : BLOCKED;
}

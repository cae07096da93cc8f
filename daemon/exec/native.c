#include "daemon/exec/native.h"

#include "protocol/base/clock.h"

enum { TRIALS = 2, FIRST_RETRIAL = 16, RETRIAL_RUNS = 256 };
#define HEAVY (60.0 * MICROSECOND)    /* by estimate or trial; no lighter step could gain */
#define DETOUR (40.0 * MICROSECOND)   /* to drain the channel, park, and launch the worker again */
#define DRAINING (20.0 * MICROSECOND) /* of that, which a batch's first step is spared */
#define SLICE_ALONE (20.0 * MILLISECOND)
#define SLICE_SHARED (120.0 * MICROSECOND)

static uint32_t blocks_of(const struct binding *binding, const struct step *step) {
    return binding_shape(binding, step->call)->grid.blocks;
}

/* It need not be ready. */
static struct kernel *kernel_of(const struct binding *binding, const struct step *step) {
    return step->call->program->kernels[binding_shape(binding, step->call)->misaligned];
}

static bool can_launch(const struct engine *engine, const struct verified *program) {
    return !program->pauses && !program->stages && /* their tensor maps are kept by workgroup */
           program->buffer_count + program->scalar_count <= NATIVE_ARGUMENTS &&
           !target_is_cpu(&engine->device.target) && !engine->store.without.native;
}

static bool is_candidate(const struct engine *engine, const struct binding *binding,
                         const struct step *step) {
    const struct stored_program *program = step->call->program;
    return step->ns[TIER_COMPILED] > HEAVY && program && blocks_of(binding, step) &&
           can_launch(engine, &program->verified);
}

bool native_stands_in(const struct engine *engine, const struct stored_program *program) {
    return engine->device.driver->toolchain->links_slowly && engine->tier == TIER_AUTO &&
           can_launch(engine, &program->verified);
}

static bool is_standing_in(const struct engine *engine, const struct binding *binding,
                           const struct step *step) {
    const struct kernel *kernel = step->call->program ? kernel_of(binding, step) : NULL;
    return kernel && kernel->state != KERNEL_READY && kernel->native &&
           kernel->native->state == KERNEL_READY && blocks_of(binding, step) &&
           native_stands_in(engine, step->call->program);
}

static struct kernel *want_native(struct stream *stream, const struct binding *binding,
                                  const struct call *call) {
    struct kernel *native =
        stored_program_native(call->program, binding_shape(binding, call)->misaligned);
    if (native && native->state != KERNEL_FAILED)
        kernel_want(native, stream->owner->limits->compile_seconds, false);
    return native;
}

void native_prepare(struct stream *stream, const struct binding *binding, const struct step *step) {
    if (is_candidate(stream->engine, binding, step) && step->ns[TIER_COMPILED] > 8 * HEAVY)
        want_native(stream, binding, step->call);
}

struct record *native_record(struct kernel *kernel, const struct binding *binding,
                             const struct call *call) {
    unsigned bits = 0; /* about those of the scalars' product */
    for (uint32_t i = 0; i < call->scalar_count; i++)
        bits +=
            63 - (unsigned)__builtin_clrsbll(scalar_value(&call->scalars[i], binding->variables));
    return &kernel->records[bits % RECORDS];
}

/* Another process on the card can spoil a trial, so there are more, ever further apart. */
static bool is_retrial(uint64_t runs) {
    return runs >= FIRST_RETRIAL && (runs % RETRIAL_RUNS == 0 || !(runs & (runs - 1)));
}

enum course native_course(struct stream *stream, const struct binding *binding,
                          const struct step *step) {
    if (is_standing_in(stream->engine, binding, step)) return COURSE_NATIVE;
    if (!is_candidate(stream->engine, binding, step)) return COURSE_RESIDENT;
    struct kernel *kernel = ready_kernel(binding, step->call);
    if (!kernel) return COURSE_RESIDENT;
    const struct record *resident = native_record(kernel, binding, step->call);
    if (resident->trials < TRIALS || is_retrial(binding->runs)) return COURSE_TRIAL;
    double blocks = blocks_of(binding, step), resident_ns = resident->ns * blocks;
    struct kernel *native =
        resident_ns > HEAVY + DETOUR ? want_native(stream, binding, step->call) : NULL;
    if (!native || native->state != KERNEL_READY) return COURSE_RESIDENT;
    double detour = step->call == binding->batch->calls ? DETOUR - DRAINING : DETOUR;
    const struct record *launched = native_record(native, binding, step->call);
    bool faster = launched->ns * blocks + detour < resident_ns;
    return launched->trials < TRIALS || is_retrial(binding->runs + 1) || faster ? COURSE_NATIVE
                                                                                : COURSE_RESIDENT;
}

void native_note_trial(struct record *record, uint64_t ns, uint32_t blocks) {
    float each = (float)ns / (float)blocks;
    record->ns = record->trials ? MIN(record->ns, each) : each;
    record->trials += record->trials < TRIALS;
}

static void on_launched(struct chore *chore) {
    struct slicing *slicing = CONTAINER_OF(chore, struct slicing, chore);
    slicing->launching = false;
    slicing->blocks_done = slicing->launch.end;
    slicing->ns += chore->took_ns;
}

/* Slices fill the chip a whole number of times where they can. */
static uint32_t slice_blocks(const struct stream *stream, double ns, uint32_t blocks,
                             uint32_t groups) {
    double wanted = stream_has_company(stream) ? SLICE_SHARED : SLICE_ALONE;
    double slices = ns / wanted;
    uint64_t chip = (uint64_t)groups * stream->engine->device.workgroups;
    if (slices <= 1) return blocks;
    return (uint32_t)MIN(MAX((uint64_t)(blocks / slices) / chip, 1) * chip, blocks);
}

static void launch_slice(struct slicing *slicing, struct stream *stream,
                         const struct binding *binding, const struct step *step) {
    const struct channel *channel = &stream->queue->channel;
    const struct stored_program *program = step->call->program;
    struct kernel *kernel = kernel_of(binding, step);
    const struct record *record = native_record(kernel->native, binding, step->call);
    if (!record->trials) record = native_record(kernel, binding, step->call);
    struct native_launch *launch = &slicing->launch;
    uint32_t groups = stored_program_native_groups(program), all = blocks_of(binding, step);
    double ns = record->trials ? (double)record->ns * all : step->ns[TIER_COMPILED];
    uint32_t blocks = MIN(slice_blocks(stream, ns, all, groups), all - slicing->blocks_done);
    item_of_step(binding, step, kernel, &launch->item);
    launch->fault =
        channel->mailbox_address + offsetof(struct mailbox, reports[channel->index].fault);
    launch->position = channel->tail;
    launch->first = slicing->blocks_done;
    launch->end = slicing->blocks_done + blocks;
    slicing->chore = (struct chore){
        .done = on_launched,
        .parked = true,
        .module = &kernel->native->module,
        .shape = {DIVIDE_UP(blocks, groups), groups * program->verified.threads,
                  kernel->native->local_bytes},
        .launch = launch,
    };
    slicing->launching = stream->keeps_queue = true;
    resident_add_chore(&stream->engine->resident, &slicing->chore);
}

enum progress native_advance(struct slicing *slicing, struct stream *stream,
                             const struct binding *binding, const struct step *step) {
    if (!stream_is_drained(stream)) return BLOCKED;
    if (slicing->blocks_done < blocks_of(binding, step)) {
        launch_slice(slicing, stream, binding, step);
        return BLOCKED;
    }
    struct kernel *native = kernel_of(binding, step)->native;
    native_note_trial(native_record(native, binding, step->call), slicing->ns,
                      slicing->blocks_done);
    if (stream_is_traced(stream))
        trace_note_native(&stream->engine->trace, &step->call->program->verified,
                          &slicing->launch.item, slicing->ns);
    stream->engine->items.native++;
    step->call->program->runs++;
    stream->keeps_queue = false;
    slicing->blocks_done = 0;
    slicing->ns = 0;
    return FINISHED;
}

/* The native tier: a kernel launched on its own while the worker is parked. */
#include "daemon/service.h"
#include "protocol/base/clock.h"

enum { TRIALS = 2, FIRST_RETRIAL = 16, RETRIAL_RUNS = 256 };
#define HEAVY (60.0 * MICROSECOND)  /* by estimate or trial; no lighter step could gain */
#define DETOUR (40.0 * MICROSECOND) /* to drain the channel, park, and launch the worker again */
#define SLICE_ALONE (20.0 * MILLISECOND)
#define SLICE_SHARED (120.0 * MICROSECOND)

static bool is_candidate(const struct session *session, const struct step *step) {
    const struct target *target = &session->owner.device->target;
    return step->ns[TIER_COMPILED] > HEAVY && step->program && step->grid.blocks &&
           !(step->program->verified.staged && target->products_need_worker) &&
           step->view_count + step->scalar_count <= NATIVE_ARGUMENTS && !target_is_cpu(target) &&
           !session->owner.without->native;
}

static struct kernel *want_native(struct session *session, const struct step *step) {
    struct kernel *native = stored_program_native(step->program, step->misaligned);
    if (native && native->state != KERNEL_FAILED)
        kernel_want(native, session->owner.account->limits.compile_seconds, false);
    return native;
}

/* For a step that is surely heavy, the two kernels compile side by side. */
void native_prepare(struct session *session, const struct step *step) {
    if (is_candidate(session, step) && step->ns[TIER_COMPILED] > 8 * HEAVY)
        want_native(session, step);
}

/* Another process on the card can spoil a trial, so there are more, ever further apart. */
static bool is_retrial(uint64_t runs) {
    return runs >= FIRST_RETRIAL && (runs % RETRIAL_RUNS == 0 || !(runs & (runs - 1)));
}

enum course native_course(struct session *session, const struct step *step) {
    const struct kernel *kernel = is_candidate(session, step) ? ready_kernel(step) : NULL;
    if (!kernel) return COURSE_RESIDENT;
    uint64_t runs = session->run.batch->runs;
    if (kernel->record.trials < TRIALS || is_retrial(runs)) return COURSE_TRIAL;
    double resident_ns = (double)kernel->record.ns * step->grid.blocks;
    const struct kernel *native = resident_ns > HEAVY + DETOUR ? want_native(session, step) : NULL;
    if (!native || native->state != KERNEL_READY) return COURSE_RESIDENT;
    bool faster = (double)native->record.ns * step->grid.blocks + DETOUR < resident_ns;
    return native->record.trials < TRIALS || is_retrial(runs + 1) || faster ? COURSE_NATIVE
                                                                            : COURSE_RESIDENT;
}

void native_note_trial(struct record *record, uint64_t ns, uint32_t blocks) {
    float each = (float)ns / (float)blocks;
    record->ns = record->trials ? MIN(record->ns, each) : each;
    record->trials += record->trials < TRIALS;
}

static void on_launched(struct chore *chore) {
    struct run *run = CONTAINER_OF(chore, struct run, chore);
    run->launching = false;
    run->blocks_done = run->launch.end;
    run->native_ns += chore->took_ns;
}

/* Slices fill the chip a whole number of times where they can. */
static uint32_t slice_blocks(const struct session *session, const struct step *step,
                             uint32_t groups) {
    const struct kernel *kernel = ready_kernel(step);
    const struct record *record =
        kernel->native->record.trials ? &kernel->native->record : &kernel->record;
    double wanted = service_is_shared(session) ? SLICE_SHARED : SLICE_ALONE;
    double slices = (double)record->ns * step->grid.blocks / wanted;
    uint64_t chip = (uint64_t)groups * session->owner.device->workgroups;
    if (slices <= 1) return step->grid.blocks;
    uint64_t blocks = (uint64_t)(step->grid.blocks / slices);
    return (uint32_t)MIN(MAX(blocks / chip, 1) * chip, step->grid.blocks);
}

static void launch_slice(struct session *session, const struct step *step) {
    struct run *run = &session->run;
    struct channel *channel = &session->queue->channel;
    const struct verified *verified = &step->program->verified;
    uint32_t groups = stored_program_native_groups(step->program);
    uint32_t blocks =
        MIN(slice_blocks(session, step, groups), step->grid.blocks - run->blocks_done);
    item_of_step(run->batch, step, &run->launch.item);
    run->launch.doorbell =
        channel->mailbox_address + offsetof(struct mailbox, doorbells[channel->index]);
    run->launch.fault =
        channel->mailbox_address + offsetof(struct mailbox, reports[channel->index].fault);
    run->launch.position = channel->tail;
    run->launch.first = run->blocks_done;
    run->launch.end = run->blocks_done + blocks;
    run->chore = (struct chore){
        .done = on_launched,
        .parked = true,
        .module = &ready_kernel(step)->native->module,
        .shape = {DIVIDE_UP(blocks, groups), groups * verified->threads,
                  ready_kernel(step)->native->local_bytes},
        .launch = &run->launch,
    };
    run->launching = true;
    resident_add_chore(&session->service->resident, &run->chore);
}

enum progress native_advance(struct session *session, const struct step *step) {
    struct run *run = &session->run;
    if (!queue_is_empty(session->queue)) return BLOCKED;
    if (run->blocks_done < step->grid.blocks) {
        launch_slice(session, step);
        return BLOCKED;
    }
    native_note_trial(&ready_kernel(step)->native->record, run->native_ns, step->grid.blocks);
    session->service->items.native++;
    run->blocks_done = 0;
    run->native_ns = 0;
    return FINISHED;
}

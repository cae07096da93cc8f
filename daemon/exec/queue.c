#include "daemon/exec/queue.h"

#include "daemon/verify/verify.h"

void queue_push(struct queue *queue, const struct operation *operation, uint64_t now) {
    if (queue_is_empty(queue)) queue->head_since = now;
    struct operation *pushed = queue_at(queue, queue->tail++);
    *pushed = *operation;
    pushed->completion = queue->channel.completions;
    pushed->staged = queue->channel.staged;
    if (pushed->concludes && pushed->ticket.awaited) queue_complete(queue);
}

void queue_complete(struct queue *queue) {
    if (!queue_is_empty(queue) &&
        queue_at(queue, queue->tail - 1)->completion == queue->channel.completions)
        channel_add_completion(&queue->channel);
}

void queue_fail(struct queue *queue, const struct error *why) {
    if (queue_is_empty(queue) || !queue_at(queue, queue->head)->failed) {
        queue->failure = *why;
        queue->failure_told = false;
    }
    for (uint64_t i = queue->head; i < queue->tail; i++) queue_at(queue, i)->failed = true;
}

/* The operation's step whose item lies at `position`, or NULL. */
static const struct step *step_at(const struct operation *operation, uint32_t position) {
    for (uint32_t i = operation->first_step; i < operation->end_step; i++) {
        const struct step *steps = operation->plan->steps;
        if (operation->position + steps[i].offset - steps[operation->first_step].offset == position)
            return &steps[i];
    }
    return NULL;
}

void queue_describe_fault(struct queue *queue, uint64_t fault, struct error *error) {
    uint32_t position = (uint32_t)(fault >> 32), uop = (uint32_t)fault - 1;
    error_set(error, UOPD_FAULT, "an access was out of bounds");
    for (uint64_t i = queue->head; i < queue->tail; i++) {
        const struct operation *operation = queue_at(queue, i);
        const struct step *step = step_at(operation, position);
        if (!step || !step->call->program) continue;
        const struct verified *verified = &step->call->program->verified;
        if (uop >= verified->program.count || !uop_is_access(&verified->program.uops[uop]))
            continue;
        char access[96];
        describe_access(verified, uop, access, sizeof access);
        error_set(error, UOPD_FAULT, "call %td (%s), uop %u: %s was out of bounds",
                  step->call - operation->plan->batch->calls, call_name(step->call),
                  verified->facts[uop].origin, access);
        return;
    }
}

void queue_describe_stall(struct queue *queue, struct error *error) {
    const struct channel *channel = &queue->channel;
    const struct operation *oldest = queue_at(queue, queue->head);
    uint32_t position = channel_consumed(channel);
    const struct step *step = queue_is_empty(queue) ? NULL : step_at(oldest, position);
    if (!step) {
        error_set(error, UOPD_DEVICE, "the worker stalled on channel %u, %u cells before its end",
                  channel->index, channel->tail - position);
        return;
    }
    const struct plan *plan = oldest->plan;
    error_set(error, UOPD_DEVICE,
              "the worker stalled at call %td (%s), which waits for %s on places %u to %u",
              step->call - plan->batch->calls, call_name(step->call),
              step->wait.last ? call_name(plan->steps[step->wait.last - 1].call) : "earlier work",
              step->wait.place, step->wait.end_place);
}

#include "daemon/queue.h"

#include "daemon/service.h"
#include "daemon/verify/verify.h"
#include "protocol/base/clock.h"

enum { AT_ONCE = 4 };          /* operations after one reserve */
#define LOAN (5 * MILLISECOND) /* of a queue, while other sessions wait for one */

static struct operation *operation_at(struct queue *queue, uint64_t number) {
    return &queue->operations[number % QUEUE_OPERATIONS];
}

/* A batch keeps its queue to its end, so a user leaves a quarter of what the others have left. */
static bool within_share(const struct session *session) {
    const struct service *service = session->service;
    unsigned share = 3 * (CHANNELS - service->queues_lent), held = 0;
    for (unsigned i = 0; i < CHANNELS && service->queues_lent >= share; i++) {
        const struct session *holder = service->queues[i].session;
        held += holder && holder->owner.account == session->owner.account;
    }
    return held < share;
}

static bool is_next(const struct session *session) {
    if (!within_share(session)) return false;
    LIST_EACH (node, &session->service->waiting)
        if (within_share(CONTAINER_OF(node, struct session, waiting)))
            return node == &session->waiting;
    return false;
}

static bool borrow(struct session *session) {
    struct service *service = session->service;
    session->wants_queue = true;
    if (!session->waiting.list) list_append(&service->waiting, &session->waiting);
    if (!is_next(session)) return false;
    for (unsigned i = 0; !session->queue; i++) {
        struct queue *queue = &service->queues[i];
        if (queue->session) continue;
        list_remove(&session->waiting);
        queue->session = session;
        queue->lent_at = service->now;
        queue->channel.turn_ns =
            cost_of_turn(&service->device.target, session->owner.account->limits.priority);
        session->queue = queue;
        service->queues_lent++;
    }
    return session->queue;
}

bool queue_reserve(struct session *session, uint32_t cells) {
    struct service *service = session->service;
    if (!session->queue && !borrow(session)) return false;
    struct queue *queue = session->queue;
    uint64_t limit = session->owner.account->limits.queued;
    if (!limit || limit > QUEUE_OPERATIONS - AT_ONCE) limit = QUEUE_OPERATIONS - AT_ONCE;
    if (queue->channel.cancelled || queue->tail - queue->head >= limit ||
        (service->waiting.first && service->now > queue->lent_at + LOAN))
        return false;
    if (channel_room(&queue->channel) >= cells + AT_ONCE * RECEIPT_CELLS) return true;
    service->starved = true; /* room comes only while the worker runs */
    return false;
}

void queue_push(struct session *session, struct operation operation) {
    struct queue *queue = session->queue;
    if (queue_is_empty(queue)) queue->head_since = session->service->now;
    operation.receipt = queue->channel.receipts;
    operation.staged = queue->channel.staged;
    *operation_at(queue, queue->tail++) = operation;
    if (operation.concludes && (operation.request.flags & FRAME_ANSWER)) queue_seal(queue);
}

void queue_seal(struct queue *queue) {
    if (!queue_is_empty(queue) &&
        operation_at(queue, queue->tail - 1)->receipt == queue->channel.receipts)
        channel_add_receipt(&queue->channel);
}

static void fail_all(struct session *session, const struct error *why) {
    struct queue *queue = session->queue;
    if (queue_is_empty(queue) || !operation_at(queue, queue->head)->failed) {
        queue->failure = *why;
        queue->failure_told = false;
    }
    for (uint64_t i = queue->head; i < queue->tail; i++) operation_at(queue, i)->failed = true;
    if (session->run.batch && session->run.started) run_abort(&session->run, why);
    loop_abort(&session->loop, why);
}

static void describe_fault(struct queue *queue, uint64_t fault, struct error *error) {
    uint32_t position = (uint32_t)(fault >> 32), uop = (uint32_t)fault - 1;
    error_set(error, UOPD_FAULT, "an access was out of bounds");
    for (uint64_t i = queue->head; i < queue->tail; i++) {
        const struct operation *operation = operation_at(queue, i);
        for (uint32_t j = operation->first_step; j < operation->end_step; j++) {
            const struct step *steps = ((const struct batch *)operation->object)->steps,
                              *step = &steps[j];
            if (operation->position + step->offset - steps[operation->first_step].offset !=
                position)
                continue;
            const struct verified *verified = step->program ? &step->program->verified : NULL;
            if (!verified || uop >= verified->program.count ||
                !uop_is_access(&verified->program.uops[uop]))
                continue;
            char access[96];
            describe_access(verified, uop, access, sizeof access);
            error_set(error, UOPD_FAULT, "call %u (%s), uop %u: %s was out of bounds", step->call,
                      step_name(step), verified->facts[uop].origin, access);
            return;
        }
    }
}

static void retire(struct session *session, const struct operation *operation, uint64_t time) {
    struct queue *queue = session->queue;
    bool awaited = operation->concludes && (operation->request.flags & FRAME_ANSWER);
    if (!operation->failed) {
        if (operation->on_done)
            operation->on_done(session, operation, time);
        else if (awaited)
            session_answer(session, &operation->request, NULL, 0);
    } else if (awaited || (operation->concludes && operation->end_step && !queue->failure_told)) {
        session_refuse(session, &operation->request, &queue->failure);
        queue->failure_told = true;
    }
    if (operation->concludes || !operation->end_step) queue->head_since = session->service->now;
    queue->channel.unstaged = operation->staged;
    queue->last_time = time;
    object_release(operation->object);
}

bool queue_retire(struct session *session) {
    struct queue *queue = session->queue;
    uint64_t first = queue->head;
    while (!queue_is_empty(queue)) {
        struct operation *operation = operation_at(queue, queue->head);
        uint64_t time = channel_receipt(&queue->channel, operation->receipt);
        if (!time) break;
        /* A later fault may have overwritten an earlier, so nothing not yet answered is trusted. */
        uint64_t fault = channel_take_fault(&queue->channel);
        if (fault) {
            struct error error;
            describe_fault(queue, fault, &error);
            fail_all(session, &error);
        }
        retire(session, operation, time);
        queue->head++;
    }
    return queue->head != first;
}

void queue_cancel(struct session *session, const struct error *why) {
    struct queue *queue = session->queue;
    if (session->run.batch) run_abort(&session->run, why);
    loop_abort(&session->loop, why);
    if (!queue || queue->channel.cancelled) return;
    fail_all(session, why);
    queue->channel.cancelled = true;
    queue->cancelled_at = session->service->now;
    channel_ring(&queue->channel);
}

void queue_yield(struct session *session) {
    struct queue *queue = session->queue;
    if (!queue_is_empty(queue) || session->run.launching || session->run.blocks_done) return;
    channel_reset(&queue->channel);
    session->device_ns += session->service->now - queue->lent_at;
    session->service->queues_lent--;
    session->queue = NULL;
    queue->session = NULL;
}

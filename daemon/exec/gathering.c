#include "daemon/exec/gathering.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/base/clock.h"

enum { COPIES_AT_ONCE = 256 };

/* A lone call that takes longer is no longer waited for, so that it cannot hold up the rest. */
#define LONGEST_TURN (100 * MILLISECOND)

/* How long calls wait, once the device is free for them, for loops that are between rounds. */
#define LINGER (2 * MILLISECOND)

/* A shared run with no state is given up if it takes longer than this, and several times as long as
 * the last. */
#define LEAST_PATIENCE (250 * MILLISECOND)
enum { PATIENCE_IN_RUNS = 4 };

struct gathering {
    struct object object;
    struct owner owner; /* of what it makes; its own, since an owner grows for one stream */
    struct attachment *attachment;
    struct stream stream;
    struct list waiting, riding, returning;

    /* A lone rider's stream holds a reference to this until the device is past its run. */
    struct object *turn;
    uint64_t turn_since, free_since;

    enum { IDLE, PROVIDING, LISTING, COPYING_IN, RUNNING, COPYING_OUT, ENDING } stage;
    uint32_t entry;
    struct run run;
    struct bytes copies; /* struct copy; those of this stage that are not yet queued */
    uint64_t failures;   /* the stream's, at the start */
    bool failed;
    struct error failure;
    uint64_t departed_at, arrived_at, patience;
};

static void destroy(struct object *object) {
    struct gathering *gathering = (struct gathering *)object;
    if (gathering->attachment) gathering->attachment->model->gathering = NULL;
    object_release(gathering->attachment);
    object_release(gathering->turn);
    bytes_free(&gathering->copies);
}

struct gathering *gathering_create(struct engine *engine, struct model *model,
                                   struct error *error) {
    struct owner *payer = model->object.owner;
    struct gathering *gathering =
        object_create(payer, sizeof *gathering, (struct usage){0}, destroy, error);
    if (!gathering) return NULL;
    gathering->owner = owner_below(payer);
    gathering->patience = LEAST_PATIENCE;
    stream_open(&gathering->stream, engine, &gathering->owner);
    snprintf(gathering->stream.label, sizeof gathering->stream.label, "model %.56s", model->name);
    if ((gathering->attachment = attachment_create(&gathering->owner, model, NULL, error)) &&
        (gathering->turn =
             object_create(payer, sizeof *gathering->turn, (struct usage){0}, NULL, error)))
        return gathering;
    object_release(gathering);
    return NULL;
}

static struct rider *rider_at(struct node *node) {
    return CONTAINER_OF(node, struct rider, node);
}

static void settle(struct rider *rider, enum ride ride) {
    list_remove(&rider->node);
    if (rider->returns) list_append(&rider->gathering->returning, &rider->node);
    rider->ride = ride;
}

static const struct model_entry *shared_entry(const struct gathering *gathering) {
    return &gathering->attachment->model->entries[gathering->entry];
}

/* ---- Choosing who rides ---- */

/* The smallest entry of a family that has so many rows, or NULL. */
static const struct model_entry *entry_for(const struct model *model, uint32_t family,
                                           uint32_t rows) {
    const struct model_entry *best = NULL;
    for (const struct model_entry *entry = model->entries;
         entry < model->entries + model->entry_count; entry++)
        if (entry->family == family && entry->rows >= rows && (!best || entry->rows < best->rows))
            best = entry;
    return best;
}

/* Only with rosters can each row have variables of its own. */
static bool can_share(const struct rider *rider, const struct rider *first) {
    size_t size = first->entry->plan->batch->variable_count * sizeof(int64_t);
    return rider->entry->family == first->entry->family &&
           (model_has_rosters(rider->attachment->model) ||
            memcmp(rider->variables, first->variables, size) == 0);
}

/* Rows of padding take as long as any, unless a row is so little that the weights set the time, as
 * with rosters. So if the `first` riders, who fit in a smaller entry, are most of them, the rest go
 * on the next run. */
static void spare_padding(struct gathering *gathering, size_t first, uint32_t smaller) {
    if (smaller == gathering->entry || 2 * first <= gathering->riding.count) return;
    gathering->entry = smaller;
    while (gathering->riding.count > first) {
        rider_at(gathering->riding.last)->put_off = true;
        list_prepend(&gathering->waiting, gathering->riding.last);
    }
}

static int64_t sum_of_variables(const struct rider *rider) {
    int64_t sum = 0; /* with rosters, each fits in 32 bits */
    for (uint32_t i = 0; i < rider->entry->plan->batch->variable_count; i++)
        sum += (int32_t)rider->variables[i];
    return sum;
}

static int compare_riders(const void *left, const void *right) {
    int64_t first = sum_of_variables(*(struct rider *const *)left);
    int64_t second = sum_of_variables(*(struct rider *const *)right);
    return (first < second) - (first > second);
}

/* A row's work grows with its integers, and workgroups take rows in order. With the longest first,
 * they finish at about one time. */
static void seat_longest_first(struct list *riding) {
    struct rider *riders[POOL_MAX_ROWS];
    size_t count = 0;
    LIST_EACH (node, riding) riders[count++] = rider_at(node);
    qsort((void *)riders, count, sizeof *riders, compare_riders);
    for (size_t i = 0; i < count; i++) list_append(riding, &riders[i]->node);
}

/* Only a call whose inputs have arrived can share a run. None is put off twice. */
static void board(struct gathering *gathering) {
    const struct model *model = gathering->attachment->model;
    uint32_t rows = 0, their_entry = 0;
    size_t sure = 0; /* so many riders go in any case */
    LIST_EACH (node, &gathering->waiting) {
        const struct rider *rider = rider_at(node);
        if (!stream_is_drained(rider->stream) ||
            (rows && !can_share(rider, rider_at(gathering->riding.first))))
            continue;
        const struct model_entry *entry =
            entry_for(model, rider->entry->family, rows + rider->entry->rows);
        if (!entry) continue;
        rows += rider->entry->rows;
        gathering->entry = (uint32_t)(entry - model->entries);
        list_append(&gathering->riding, node);
        if (rows == entry->rows || rider->put_off)
            sure = gathering->riding.count, their_entry = gathering->entry;
    }
    if (model_has_rosters(model))
        seat_longest_first(&gathering->riding);
    else
        spare_padding(gathering, sure, their_entry);
}

/* Returns whether a shared run is to start. */
static bool depart(struct gathering *gathering) {
    uint64_t now = gathering->stream.engine->now;
    if (gathering->turn->references > 1 && now < gathering->turn_since + LONGEST_TURN)
        return gathering->free_since = now, false;
    if (gathering->returning.first && now < gathering->free_since + LINGER) return false;
    if (gathering->waiting.first)
        LIST_EACH (node, &gathering->returning) list_remove(node);
    board(gathering);
    if (gathering->riding.count > 1) {
        gathering->stage = PROVIDING;
        gathering->failures = gathering->stream.failures;
        gathering->failed = false;
        gathering->run.stage = RUN_PREPARING;
        gathering->departed_at = now;
    } else if (gathering->riding.first || gathering->waiting.first) {
        settle(rider_at((gathering->riding.first ? gathering->riding : gathering->waiting).first),
               RIDE_ALONE);
        object_hold(gathering->turn);
        gathering->turn_since = now;
    }
    return gathering->stage != IDLE;
}

/* ---- A shared run ---- */

static enum progress locate(struct stream *stream, struct attachment *attachment,
                            const struct wire_port *port, uint64_t *address, struct error *error) {
    enum progress progress = attached_provide_buffer(stream, attachment, port->buffer, error);
    const struct buffer *buffer = ids_get(&attachment->scope.ids, ID_BUFFER, port->buffer + 1);
    if (buffer) *address = buffer->block.address + port->offset;
    return progress;
}

static void list_copy(struct gathering *gathering, struct copy copy) {
    bytes_append(&gathering->copies, &copy, sizeof copy);
}

/* Lists the copies between each rider's rows of a port, and its place among the shared ones. Rows
 * of padding get zeros, since an earlier caller's inputs may be what made a run fail. */
static enum progress list_port(struct gathering *gathering, uint32_t index, bool inwards,
                               struct error *error) {
    const struct wire_port *shared = &shared_entry(gathering)->ports[index];
    uint64_t start = 0, pitch = shared->size / shared->outer;
    enum progress progress =
        locate(&gathering->stream, gathering->attachment, shared, &start, error);
    uint64_t end = start + pitch;
    for (struct node *node = gathering->riding.first; node && progress == FINISHED;
         node = node->next) {
        const struct rider *rider = rider_at(node);
        const struct wire_port *port = &rider->entry->ports[index];
        const struct buffer *own =
            ids_get(&rider->attachment->scope.ids, ID_BUFFER, port->buffer + 1);
        uint64_t size = port->size / port->outer;
        for (uint32_t i = 0; own && i < port->outer; i++) { /* with none, no call touches it */
            uint64_t here = own->block.address + port->offset + i * size, there = start + i * pitch;
            list_copy(gathering,
                      (struct copy){inwards ? there : here, inwards ? here : there, size});
        }
        start += size;
    }
    for (uint32_t i = 0; inwards && start < end && i < shared->outer; i++)
        list_copy(gathering, (struct copy){start + i * pitch, 0, end - start});
    return gathering->copies.failed ? fail_memory(error) : progress;
}

static enum progress list_copies(struct gathering *gathering, bool inwards, struct error *error) {
    const struct model_entry *entry = shared_entry(gathering);
    uint32_t end = entry->input_count + (inwards ? 0 : entry->output_count);
    enum progress progress = FINISHED;
    for (uint32_t i = inwards ? 0 : entry->input_count; i < end && progress == FINISHED; i++)
        progress = list_port(gathering, i, inwards, error);
    if (progress != FINISHED) bytes_free(&gathering->copies);
    return progress;
}

static enum progress queue_copies(struct gathering *gathering, bool inwards, struct error *error) {
    struct stream *stream = &gathering->stream;
    struct bytes *copies = &gathering->copies;
    enum progress progress = copies->size ? FINISHED : list_copies(gathering, inwards, error);
    while (copies->size) {
        uint32_t count = (uint32_t)MIN(copies->size / sizeof(struct copy), COPIES_AT_ONCE);
        if (!stream_reserve(stream, count * COPY_CELLS)) return BLOCKED;
        copies->size -= count * sizeof(struct copy);
        channel_copy_together(&stream->queue->channel, &stream->engine->device,
                              (const struct copy *)(copies->data + copies->size), count);
        stream_push(stream, (struct operation){0});
    }
    return progress;
}

/* Rows of padding get slot 0, which is no one's. */
static enum progress write_roster(struct gathering *gathering) {
    int32_t roster[POOL_MAX_ROWS * (1 + POOL_MAX_INTEGERS)];
    const struct model_entry *entry = shared_entry(gathering);
    if (!entry->roster) return FINISHED;
    uint32_t variables = entry->plan->batch->variable_count;
    uint32_t size = entry->rows * (1 + variables) * (uint32_t)sizeof *roster;
    int32_t *cell = memset(roster, 0, size);
    LIST_EACH (node, &gathering->riding) {
        const struct rider *rider = rider_at(node);
        *cell++ = (int32_t)rider->attachment->lease.slot;
        for (uint32_t i = 0; i < variables; i++) *cell++ = (int32_t)rider->variables[i];
    }
    const struct buffer *buffer =
        ids_get(&gathering->attachment->scope.ids, ID_BUFFER, entry->roster);
    return !buffer || stream_write(&gathering->stream, buffer->block.address, roster, size, NULL)
               ? FINISHED
               : BLOCKED;
}

static const int64_t *largest_variables(const struct gathering *gathering, int64_t *largest) {
    uint32_t count = shared_entry(gathering)->plan->batch->variable_count;
    for (uint32_t i = 0; i < count; i++) {
        largest[i] = INT64_MIN;
        LIST_EACH (node, &gathering->riding)
            largest[i] = MAX(largest[i], rider_at(node)->variables[i]);
    }
    return largest;
}

static enum progress start_run(struct gathering *gathering, struct error *error) {
    struct binding *binding;
    struct callee callee = {gathering->attachment, gathering->entry};
    enum progress progress = attached_provide_binding(&gathering->stream, callee, &binding, error);
    if (progress != FINISHED) return progress;
    int64_t largest[POOL_MAX_INTEGERS];
    struct uopd_arguments arguments = {.variables = rider_at(gathering->riding.first)->variables,
                                       .variable_count = binding->batch->variable_count};
    if (shared_entry(gathering)->roster)
        arguments.variables = largest_variables(gathering, largest);
    if (!binding_bind(binding, &gathering->attachment->scope.ids, &arguments, error)) return FAILED;
    binding->tally = NULL; /* the riders' runs were counted */
    run_start(&gathering->run, &gathering->stream, binding, true, NULL);
    return FINISHED;
}

static enum progress advance_stage(struct gathering *gathering, struct error *error) {
    switch (gathering->stage) {
    case PROVIDING: return gathering->failed ? FAILED : start_run(gathering, error);
    case LISTING: return write_roster(gathering);
    case COPYING_IN: return queue_copies(gathering, true, error);
    case RUNNING: return run_advance(&gathering->run, error);
    case COPYING_OUT: return queue_copies(gathering, false, error);
    default: return stream_is_drained(&gathering->stream) ? FINISHED : BLOCKED;
    }
}

static bool may_have_changed_state(const struct gathering *gathering) {
    return gathering->attachment->model->has_state && gathering->run.stage >= RUN_STARTED;
}

static void note_success(struct gathering *gathering) {
    struct engine *engine = gathering->stream.engine;
    struct model *model = gathering->attachment->model;
    uint64_t took = engine->now - gathering->departed_at;
    gathering->patience = MAX(LEAST_PATIENCE, PATIENCE_IN_RUNS * took);
    engine->shared_calls += gathering->riding.count;
    model->shared_calls += gathering->riding.count;
    model->shared_runs++;
}

/* Whose call made it fail is not known, so each then runs alone if it can, for its own result. */
static void arrive(struct gathering *gathering) {
    const struct stream *stream = &gathering->stream;
    if (stream->failures != gathering->failures)
        gathering->failed = true, gathering->failure = stream->failure;
    enum ride ride = !gathering->failed                  ? RIDE_DONE
                     : may_have_changed_state(gathering) ? RIDE_FAILED
                                                         : RIDE_ALONE;
    if (ride == RIDE_DONE) note_success(gathering);
    LIST_EACH (node, &gathering->riding) {
        if (ride == RIDE_ALONE) object_hold(gathering->turn);
        if (ride == RIDE_FAILED) rider_at(node)->failure = gathering->failure;
        settle(rider_at(node), ride);
    }
    gathering->arrived_at = gathering->turn_since = gathering->free_since = stream->engine->now;
    gathering->stage = IDLE;
}

static void give_up(struct gathering *gathering) {
    if (gathering->failed) return;
    stream_cancel(&gathering->stream, &(struct error){UOPD_CANCELLED, "its callers cancelled it"});
    gathering->failed = true;
}

static bool is_cancelled(const struct rider *rider) {
    return rider->stream->cancels != rider->cancels;
}

/* Calls with no state can each start again alone, where they hold up no other. */
static bool is_needed(const struct gathering *gathering) {
    if (!gathering->attachment->model->has_state) return false;
    LIST_EACH (node, &gathering->riding)
        if (!is_cancelled(rider_at(node))) return true;
    return false;
}

/* Patience doubles, since the run may just be a long one. */
static void give_up_if_overdue(struct gathering *gathering) {
    if (gathering->stage == IDLE || gathering->failed ||
        gathering->stream.engine->now - gathering->departed_at < gathering->patience ||
        is_needed(gathering))
        return;
    give_up(gathering);
    gathering->patience *= 2;
}

static void advance(struct gathering *gathering) {
    stream_retire(&gathering->stream);
    give_up_if_overdue(gathering);
    while (gathering->stage != IDLE || depart(gathering)) {
        enum progress progress = advance_stage(gathering, &gathering->failure);
        if (progress == BLOCKED) break;
        if (progress == FAILED && gathering->run.binding) run_drop(&gathering->run);
        gathering->failed |= progress == FAILED;
        if (gathering->stage == ENDING)
            arrive(gathering);
        else
            gathering->stage = progress == FAILED ? ENDING : gathering->stage + 1;
    }
    stream_flush(&gathering->stream);
}

/* ---- Riders ---- */

void rider_join(struct rider *rider, const struct run *run, struct callee callee) {
    struct attachment *attachment = callee.attachment;
    rider_leave(rider);
    rider->ride = RIDE_ALONE;
    if (!attachment || !attachment->model->entries[callee.entry].family) return;
    rider->gathering = object_hold(attachment->gathering);
    rider->ride = RIDE_BLOCKED;
    rider->put_off = false;
    rider->stream = run->stream;
    rider->cancels = run->stream->cancels;
    rider->attachment = attachment;
    rider->entry = &attachment->model->entries[callee.entry];
    rider->variables = run->binding->variables;
    list_append(&rider->gathering->waiting, &rider->node);
}

static void await_ride(struct rider *rider) {
    struct gathering *gathering = rider->gathering;
    if (rider->node.list == &gathering->waiting && is_cancelled(rider)) {
        object_hold(gathering->turn);
        settle(rider, RIDE_ALONE);
        return;
    }
    if (is_cancelled(rider) && !is_needed(gathering)) give_up(gathering);
    advance(gathering);
}

enum progress rider_run(struct rider *rider, struct run *run, struct error *error) {
    if (!rider->gathering) return run_advance(run, error);
    if (rider->ride == RIDE_BLOCKED) await_ride(rider);
    if (rider->ride == RIDE_BLOCKED) return BLOCKED;
    if (rider->ride != RIDE_ALONE) {
        run_drop(run);
        return rider->ride == RIDE_DONE ? FINISHED : (*error = rider->failure, FAILED);
    }
    enum progress progress = run_advance(run, error);
    struct object *turn = rider->gathering->turn;
    if (progress != BLOCKED && !stream_release(rider->stream, turn)) object_release(turn);
    return progress;
}

bool rider_is_boarding(const struct rider *rider) {
    const struct gathering *gathering = rider->gathering;
    return gathering && rider->node.list && gathering->stage != ENDING &&
           gathering->stream.engine->now < gathering->arrived_at + LINGER;
}

bool rider_has_company(const struct rider *rider) {
    return rider->gathering && rider->node.list == &rider->gathering->riding;
}

void rider_leave(struct rider *rider) {
    list_remove(&rider->node);
    object_release(rider->gathering);
    rider->gathering = NULL;
}

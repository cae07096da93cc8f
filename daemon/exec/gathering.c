#include "daemon/exec/gathering.h"

#include <stdio.h>
#include <string.h>

#include "daemon/exec/run.h"
#include "protocol/base/clock.h"

enum { COPIES_AT_ONCE = 256 };

/* A lone call that takes longer is no longer waited for, so that it cannot hold up the rest. */
#define LONGEST_TURN (100 * MILLISECOND)

/* A shared run is given up if it takes longer than this, and several times as long as the last. */
#define LEAST_PATIENCE (250 * MILLISECOND)
enum { PATIENCE_IN_RUNS = 4 };

struct gathering {
    struct object object;
    struct owner owner; /* of what it makes; its own, since an owner grows for one stream */
    struct attachment *attachment;
    struct stream stream;
    struct list waiting, riding;

    /* A lone rider's stream holds a reference to this until the device is past its run. */
    struct object *turn;
    uint64_t turn_since;

    enum { IDLE, PROVIDING, COPYING_IN, RUNNING, COPYING_OUT, ENDING } stage;
    uint32_t entry;
    struct run run;
    struct bytes copies; /* struct copy; those of this stage that are not yet queued */
    uint64_t failures;   /* the stream's, at the start */
    bool failed;
    uint64_t departed_at, patience;
};

static void destroy(struct object *object) {
    struct gathering *gathering = (struct gathering *)object;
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
    rider->ride = ride;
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

static bool can_share(const struct rider *rider, const struct rider *first) {
    size_t size = first->entry->plan->batch->variable_count * sizeof(int64_t);
    return rider->entry->family == first->entry->family &&
           memcmp(rider->variables, first->variables, size) == 0;
}

/* Rows of padding take as long as any. So if the `first` riders, who fit in a smaller entry, are
 * most of them, the rest go on the next run. */
static void spare_padding(struct gathering *gathering, size_t first, uint32_t smaller) {
    if (smaller == gathering->entry || 2 * first <= gathering->riding.count) return;
    gathering->entry = smaller;
    while (gathering->riding.count > first) {
        rider_at(gathering->riding.last)->put_off = true;
        list_prepend(&gathering->waiting, gathering->riding.last);
    }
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
    spare_padding(gathering, sure, their_entry);
}

/* Returns whether a shared run is to start. */
static bool depart(struct gathering *gathering) {
    uint64_t now = gathering->stream.engine->now;
    if (gathering->turn->references > 1 && now < gathering->turn_since + LONGEST_TURN) return false;
    board(gathering);
    if (gathering->riding.count > 1) {
        gathering->stage = PROVIDING;
        gathering->failures = gathering->stream.failures;
        gathering->failed = false;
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

/* Lists the copies between each rider's rows of a port, and its place among the shared ones. */
static enum progress list_port(struct gathering *gathering, uint32_t index, bool inwards,
                               struct error *error) {
    const struct wire_port *shared =
        &gathering->attachment->model->entries[gathering->entry].ports[index];
    uint64_t start = 0, pitch = shared->size / shared->outer;
    enum progress progress =
        locate(&gathering->stream, gathering->attachment, shared, &start, error);
    for (struct node *node = gathering->riding.first; node && progress == FINISHED;
         node = node->next) {
        const struct rider *rider = rider_at(node);
        const struct wire_port *port = &rider->entry->ports[index];
        const struct buffer *own =
            ids_get(&rider->attachment->scope.ids, ID_BUFFER, port->buffer + 1);
        uint64_t size = port->size / port->outer;
        for (uint32_t i = 0; own && i < port->outer; i++) { /* with none, no call touches it */
            uint64_t here = own->block.address + port->offset + i * size, there = start + i * pitch;
            struct copy copy = {inwards ? there : here, inwards ? here : there, size};
            bytes_append(&gathering->copies, &copy, sizeof copy);
        }
        start += size;
    }
    return gathering->copies.failed ? fail_memory(error) : progress;
}

static enum progress list_copies(struct gathering *gathering, bool inwards, struct error *error) {
    const struct model_entry *entry = &gathering->attachment->model->entries[gathering->entry];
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

static enum progress start_run(struct gathering *gathering, struct error *error) {
    struct binding *binding;
    enum progress progress = attached_provide_binding(&gathering->stream, gathering->attachment,
                                                      gathering->entry, &binding, error);
    if (progress != FINISHED) return progress;
    struct uopd_arguments arguments = {.variables = rider_at(gathering->riding.first)->variables,
                                       .variable_count = binding->batch->variable_count};
    if (!binding_bind(binding, &gathering->attachment->scope.ids, &arguments, error)) return FAILED;
    binding->tally = NULL; /* the riders' runs were counted */
    run_start(&gathering->run, &gathering->stream, binding, true, NULL);
    return FINISHED;
}

static enum progress advance_stage(struct gathering *gathering, struct error *error) {
    switch (gathering->stage) {
    case PROVIDING: return gathering->failed ? FAILED : start_run(gathering, error);
    case COPYING_IN: return queue_copies(gathering, true, error);
    case RUNNING: return run_advance(&gathering->run, error);
    case COPYING_OUT: return queue_copies(gathering, false, error);
    default: return stream_is_drained(&gathering->stream) ? FINISHED : BLOCKED;
    }
}

/* Whose call made it fail is not known, so each then runs alone and has its own result. */
static void arrive(struct gathering *gathering) {
    bool ok = !gathering->failed && gathering->stream.failures == gathering->failures;
    uint64_t took = gathering->stream.engine->now - gathering->departed_at;
    if (ok) gathering->patience = MAX(LEAST_PATIENCE, PATIENCE_IN_RUNS * took);
    gathering->stream.engine->shared_calls += ok ? gathering->riding.count : 0;
    LIST_EACH (node, &gathering->riding) {
        if (!ok) object_hold(gathering->turn);
        settle(rider_at(node), ok ? RIDE_DONE : RIDE_ALONE);
    }
    if (!ok) gathering->turn_since = gathering->stream.engine->now;
    gathering->stage = IDLE;
}

/* Its calls have no state, so each can start again alone, where it holds up no other. */
static void give_up(struct gathering *gathering) {
    if (gathering->failed) return;
    stream_cancel(&gathering->stream, &(struct error){UOPD_CANCELLED, "its calls run alone"});
    gathering->failed = true;
}

/* Patience doubles, since the run may just be a long one. */
static void give_up_if_overdue(struct gathering *gathering) {
    if (gathering->stage == IDLE || gathering->failed ||
        gathering->stream.engine->now - gathering->departed_at < gathering->patience)
        return;
    give_up(gathering);
    gathering->patience *= 2;
}

static void advance(struct gathering *gathering) {
    struct error ignored;
    stream_retire(&gathering->stream);
    give_up_if_overdue(gathering);
    while (gathering->stage != IDLE || depart(gathering)) {
        enum progress progress = advance_stage(gathering, &ignored);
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

void rider_join(struct rider *rider, struct stream *stream, struct attachment *attachment,
                uint32_t entry, const int64_t *variables) {
    *rider = (struct rider){.gathering = object_hold(attachment->model->gathering),
                            .stream = stream,
                            .cancels = stream->cancels,
                            .attachment = attachment,
                            .entry = &attachment->model->entries[entry],
                            .variables = variables};
    list_append(&rider->gathering->waiting, &rider->node);
}

enum ride rider_advance(struct rider *rider) {
    struct gathering *gathering = rider->gathering;
    if (rider->node.list == &gathering->waiting && rider->stream->cancels != rider->cancels) {
        object_hold(gathering->turn);
        settle(rider, RIDE_ALONE);
    }
    if (rider->node.list == &gathering->riding && rider->stream->cancels != rider->cancels)
        give_up(gathering);
    if (rider->ride == RIDE_BLOCKED) advance(gathering);
    return rider->ride;
}

void rider_leave(struct rider *rider) {
    if (!rider->gathering) return;
    struct object *turn = rider->ride == RIDE_ALONE ? rider->gathering->turn : NULL;
    if (!stream_release(rider->stream, turn)) object_release(turn);
    object_release(rider->gathering);
    rider->gathering = NULL;
}

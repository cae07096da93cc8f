/* A model's state, by the names of its arrays. It is only ever read or changed between whole runs.
 */
#include <stdlib.h>
#include <string.h>

#include "protocol/client/model.h"
#include "protocol/format/strides.h"

/* ---- Whole runs ---- */

/* Models over lent memory may have any of it in common. */
static bool disturbs(const uopd_model *looping, const struct instance *instance,
                     enum state_use use) {
    return (looping->instance == instance || (looping->instance->is_lent && instance->is_lent)) &&
           (use == STATE_CHANGE || looping->fit.entry->changes_state);
}

bool state_keep(struct instance *instance, enum state_use use, struct error *error) {
    uopd_session *session = instance->session;
    if (!connection_lock(&session->connection, error)) return false;
    bool behind = false;
    for (const struct exchange *other = session->waiting; other; other = other->next)
        behind |= other->ahead_of == pthread_self() && disturbs(other->looping, instance, use);
    connection_unlock(&session->connection);
    if (behind)
        return fail(error, UOPD_INVALID,
                    "the device has run ahead of this loop, so its state is a later round's; "
                    "close the loop first, or run loops of fewer rounds and use the state between "
                    "them");
    return session_keep(session, error);
}

/* Finds out how the run ended that no one waited for, if there was one. */
static bool settle(struct instance *instance, struct error *error) {
    uopd_session *session = instance->session;
    if (!instance->abandoned) return true;
    if (!succeeded(uopd_synchronize(session), error) ||
        !connection_lock(&session->connection, error))
        return false;
    instance->tears += session->last_cut >= instance->abandoned;
    instance->abandoned = 0;
    connection_unlock(&session->connection);
    return true;
}

bool state_check_whole(struct instance *instance, uint32_t index, struct error *error) {
    const struct file_buffer *buffer = &instance->file.buffers[index];
    if (!settle(instance, error)) return false;
    return !buffer->is_state || instance->buffers[index].mended_at == instance->tears ||
           fail(error, UOPD_INVALID,
                "a run failed part of the way, so \"%s\" may be half changed; %s",
                buffer->saved_name ? buffer->saved_name : buffer->array.name,
                instance->is_lent
                    ? "write all the state anew, or restore its Tensors and freeze again"
                    : "reset the model, or write all its state anew");
}

/* ---- Arrays ---- */

bool state_read(uopd_session *session, const struct file_ports *state, uint32_t index,
                struct uopd_view view, void *data, struct error *error) {
    const json_t *strides = state->strides[index];
    if (!strides) return succeeded(uopd_read(session, &view, data), error);
    char *span = malloc(view.size);
    bool ok = (span || fail_memory(error)) && succeeded(uopd_read(session, &view, span), error);
    if (ok) strides_gather(&state->ports[index], strides, span, data);
    free(span);
    return ok;
}

static bool state_write(uopd_session *session, const struct file_ports *state, uint32_t index,
                        struct uopd_view view, const void *data, struct error *error) {
    const json_t *strides = state->strides[index];
    if (!strides) return succeeded(uopd_write(session, &view, data), error);
    char *span = malloc(view.size);
    bool ok = (span || fail_memory(error)) && succeeded(uopd_read(session, &view, span), error);
    if (ok) strides_scatter(&state->ports[index], strides, data, span);
    ok = ok && succeeded(uopd_write(session, &view, span), error);
    free(span);
    return ok;
}

static bool find_array(const struct instance *instance, const char *name, uint64_t size,
                       uint32_t *index, struct error *error) {
    if (!state_find(&instance->file, name, index, error)) return false;
    const struct uopd_port *array = &instance->file.state.ports[*index];
    return array->size == size ||
           fail(error, UOPD_INVALID, "\"%s\" (%s) has %lu bytes, but %lu were given", name,
                port_describe(array).text, array->size, size);
}

static bool read_array(struct instance *instance, uint32_t index, void *data, struct error *error) {
    const struct file_ports *state = &instance->file.state;
    return state_read(instance->session, state, index, instance_place(instance, state, 0, index),
                      data, error) ||
           fail_at(error, "\"%s\"", state->ports[index].name);
}

/* A constant takes only the values that it has, as when all of some state is written back. */
static bool holds(struct instance *instance, uint32_t index, const void *data,
                  struct error *error) {
    const struct uopd_port *array = &instance->file.state.ports[index];
    char *present = malloc(array->size + 1);
    bool ok = (present || fail_memory(error)) && read_array(instance, index, present, error) &&
              (memcmp(present, data, array->size) == 0 ||
               fail(error, UOPD_INVALID,
                    "\"%s\" was a constant when the model was frozen, and is built into its "
                    "programs; to change it, give it memory with clone() and freeze again",
                    array->name));
    free(present);
    return ok;
}

static bool write_array(struct instance *instance, uint32_t index, const void *data,
                        struct error *error) {
    const struct file_ports *state = &instance->file.state;
    uint32_t home = state->views[index].buffer - 1;
    bool is_shared = instance->attachment && !instance->file.buffers[home].is_state &&
                     !stream_suffix(state->ports[index].name, RANDOM_KEY);
    if (is_shared)
        return fail(error, UOPD_INVALID, "\"%s\" is among the weights that all clients share",
                    state->ports[index].name);
    if (instance->file.buffers[home].is_constant && !holds(instance, index, data, error))
        return false;
    instance->buffers[home].written = true;
    if (!settle(instance, error) ||
        !state_write(instance->session, state, index, instance_place(instance, state, 0, index),
                     data, error) ||
        !succeeded(uopd_synchronize(instance->session), error))
        return fail_at(error, "\"%s\"", state->ports[index].name);
    if (state->ports[index].size == instance->file.buffers[home].array.size)
        instance->buffers[home].mended_at = instance->tears;
    return true;
}

/* Ends a public call that has kept the session. */
static enum uopd_status release(struct instance *instance, bool ok, const struct error *error) {
    session_release(instance->session);
    return conclude(ok, error);
}

/* The check comes after the read, by when all earlier runs have ended. */
enum uopd_status uopd_model_read(uopd_model *model, const char *name, void *data, uint64_t size) {
    struct instance *instance = model->instance;
    struct error error;
    uint32_t index;
    if (!find_array(instance, name, size, &index, &error) ||
        !state_keep(instance, STATE_READ, &error))
        return conclude(false, &error);
    bool ok = read_array(instance, index, data, &error) &&
              state_check_whole(instance, instance->file.state.views[index].buffer - 1, &error);
    return release(instance, ok, &error);
}

enum uopd_status uopd_model_write(uopd_model *model, const char *name, const void *data,
                                  uint64_t size) {
    struct instance *instance = model->instance;
    struct error error;
    uint32_t index;
    if (!find_array(instance, name, size, &index, &error) ||
        !state_keep(instance, STATE_CHANGE, &error))
        return conclude(false, &error);
    return release(instance, write_array(instance, index, data, &error), &error);
}

enum uopd_status uopd_model_reset(uopd_model *model) {
    struct error error;
    if (!state_keep(model->instance, STATE_CHANGE, &error)) return conclude(false, &error);
    return release(model->instance, instance_reset(model->instance, false, &error), &error);
}

/* A model that draws no random numbers has nothing to seed. A further stream is kept apart from the
 * first by a count that starts far on. */
static bool seed_array(struct instance *instance, uint32_t index, uint32_t seed,
                       struct error *error) {
    const struct uopd_port *array = &instance->file.state.ports[index];
    const char *stream = stream_suffix(array->name, RANDOM_COUNT);
    uint32_t words[2] = {0};
    if (array->size != sizeof words) return true;
    if (stream) {
        words[1] = *stream ? (uint32_t)strtoul(stream + 1, NULL, 10) << 20 : 0;
        return write_array(instance, index, words, error);
    }
    if (!stream_suffix(array->name, RANDOM_KEY)) return true;
    if (!read_array(instance, index, words, error)) return false;
    words[1] = seed;
    return write_array(instance, index, words, error);
}

enum uopd_status uopd_model_seed(uopd_model *model, uint32_t seed) {
    struct instance *instance = model->instance;
    struct error error;
    if (!state_keep(instance, STATE_CHANGE, &error)) return conclude(false, &error);
    bool ok = true;
    for (uint32_t i = 0; ok && i < instance->file.state.count; i++)
        ok = seed_array(instance, i, seed, &error);
    return release(instance, ok, &error);
}

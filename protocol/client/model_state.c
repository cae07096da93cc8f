/* A model's state, by the names of its arrays. */
#include <string.h>

#include "protocol/client/model.h"

static bool find_array(const struct instance *instance, const char *name, uint64_t size,
                       struct uopd_view *view, struct error *error) {
    const struct file_ports *state = &instance->file.state;
    uint32_t index;
    if (!port_find(state->ports, state->count, "stored array", name, &index, error)) return false;
    *view = state->views[index];
    return view->size == size ||
           fail(error, UOPD_INVALID, "\"%s\" (%s) has %lu bytes, but %lu were given", name,
                port_describe(&state->ports[index]).text, view->size, size);
}

enum uopd_status uopd_model_read(uopd_model *model, const char *name, void *data, uint64_t size) {
    struct error error;
    struct uopd_view view;
    if (!find_array(model->instance, name, size, &view, &error)) return conclude(false, &error);
    view = instance_place(model->instance, view);
    return uopd_read(model->instance->session, &view, data);
}

static bool write_array(struct instance *instance, const char *name, const void *data,
                        uint64_t size, struct error *error) {
    struct uopd_view view;
    if (!find_array(instance, name, size, &view, error)) return false;
    instance->buffers[view.buffer - 1].written = true;
    view = instance_place(instance, view);
    bool ok = succeeded(uopd_write(instance->session, &view, data), error) &&
              succeeded(uopd_synchronize(instance->session), error);
    if (!ok && instance->attachment && error->status == UOPD_INVALID)
        error_locate(error, "\"%s\" is among the weights that all clients share", name);
    return ok;
}

enum uopd_status uopd_model_write(uopd_model *model, const char *name, const void *data,
                                  uint64_t size) {
    struct error error;
    return conclude(write_array(model->instance, name, data, size, &error), &error);
}

enum uopd_status uopd_model_reset(uopd_model *model) {
    struct error error;
    return conclude(instance_reset(model->instance, &error), &error);
}

/* A model that draws no random numbers has nothing to seed. */
enum uopd_status uopd_model_seed(uopd_model *model, uint32_t seed) {
    struct error error;
    struct uopd_view view;
    uint32_t key[2], count[2] = {0};
    if (!find_array(model->instance, RANDOM_KEY, sizeof key, &view, &error)) return UOPD_OK;
    bool ok = succeeded(uopd_model_read(model, RANDOM_KEY, key, sizeof key), &error);
    key[1] = seed;
    return conclude(ok && write_array(model->instance, RANDOM_KEY, key, sizeof key, &error) &&
                        write_array(model->instance, RANDOM_COUNT, count, sizeof count, &error),
                    &error);
}

#include "protocol/client/model.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/base/files.h"

/* ---- Making a model ---- */

static bool create_buffer(uopd_model *model, uint32_t index, const struct uopd_view *lent,
                          struct error *error) {
    struct model_buffer *buffer = &model->buffers[index];
    uint64_t size = model->file.buffers[index].array.size;
    if (lent) {
        *buffer = (struct model_buffer){*lent, true};
        return lent->size == size ||
               fail(error, UOPD_INVALID, "it takes %lu bytes, but its view has %lu", size,
                    lent->size);
    }
    buffer->view.size = size;
    return succeeded(uopd_buffer_create(model->session, size, &buffer->view.buffer), error);
}

static void place_views(const uopd_model *model, struct uopd_view *views, size_t count) {
    for (struct uopd_view *view = views; count--; view++) {
        if (!view->buffer) continue; /* an integer input */
        const struct uopd_view *home = &model->buffers[view->buffer - 1].view;
        view->buffer = home->buffer;
        view->offset += home->offset;
    }
}

static bool create_batch(uopd_model *model, struct error *error) {
    struct batch_file *file = &model->file;
    struct uopd_call *calls = (struct uopd_call *)file->calls.data;
    struct uopd_view *views = (struct uopd_view *)file->views.data;
    struct bytes scratch = {0};
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == BUFFER_SCRATCH)
            bytes_append(&scratch, &model->buffers[i].view, sizeof *views);
    struct uopd_batch batch = {
        .calls = calls,
        .views = views,
        .scalars = (struct uopd_scalar *)file->scalars.data,
        .scratch = (struct uopd_view *)scratch.data,
        .call_count = (uint32_t)(file->calls.size / sizeof *calls),
        .view_count = (uint32_t)(file->views.size / sizeof *views),
        .scalar_count = (uint32_t)(file->scalars.size / sizeof *batch.scalars),
        .scratch_count = (uint32_t)(scratch.size / sizeof *views),
        .variable_count = file->integer_count,
    };
    for (uint32_t i = 0; i < batch.call_count; i++)
        if (calls[i].program) calls[i].program = model->programs[calls[i].program - 1];
    place_views(model, views, batch.view_count);
    place_views(model, file->inputs.views, file->inputs.count);
    place_views(model, file->outputs.views, file->outputs.count);
    bool ok = (!scratch.failed || fail_memory(error)) &&
              succeeded(uopd_batch_create(model->session, &batch, &model->batch), error);
    bytes_free(&scratch);
    return ok;
}

static void describe(uopd_model *model) {
    const struct batch_file *file = &model->file;
    const struct uopd_device *meant = &file->made_for, *actual = uopd_device(model->session);
    model->info = (struct uopd_model_info){file->inputs.ports, file->outputs.ports,
                                           file->inputs.count, file->outputs.count, NULL};
    if (!meant->wave_size || (meant->wave_size == actual->wave_size &&
                              strcmp(meant->architecture, actual->architecture) == 0))
        return;
    snprintf(model->warning, sizeof model->warning,
             "it was made for %s (%s, waves of %u), and may be slower on %s (%s, waves of %u); "
             "freeze it here for full speed",
             meant->name, meant->architecture, meant->wave_size, actual->name, actual->architecture,
             actual->wave_size);
    model->info.warning = model->warning;
}

/* `lent` is NULL, or has a view for each listed buffer. */
static bool instantiate(uopd_model *model, const struct uopd_view *lent, struct error *error) {
    const struct batch_file *file = &model->file;
    model->buffers = calloc(file->buffer_count + 1, sizeof *model->buffers);
    model->programs = calloc(file->program_count + 1, sizeof *model->programs);
    if (!model->buffers || !model->programs) return fail_memory(error);
    for (uint32_t i = 0; i < file->program_count; i++) {
        const char *text = file->programs[i].text.data;
        if (!succeeded(uopd_program_create(model->session, text, &model->programs[i]), error))
            return fail_at(error, "programs: %s", file->programs[i].name);
    }
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (!create_buffer(model, i, lent && i < file->listed_buffer_count ? &lent[i] : NULL,
                           error))
            return fail_at(error, "buffer \"%s\"", file->buffers[i].array.name);
    if (!create_batch(model, error)) return fail_at(error, "calls");
    describe(model);
    return true;
}

struct upload {
    const struct safetensors *weights;
    char *staging;
    uint64_t done, total;
    model_progress *on_progress;
};

static bool upload_buffer(uopd_model *model, uint32_t index, struct upload *upload,
                          struct error *error) {
    const struct uopd_port *array = &model->file.buffers[index].array;
    struct uopd_view piece = model->buffers[index].view;
    uint64_t start = 0;
    if (array->size && !safetensors_find(upload->weights, array, &start, error)) return false;
    for (; piece.offset < array->size; piece.offset += piece.size) {
        piece.size = MIN(array->size - piece.offset, MODEL_STAGING_SIZE);
        if (!safetensors_read(upload->weights, start + piece.offset, upload->staging, piece.size,
                              error) ||
            !succeeded(uopd_write(model->session, &piece, upload->staging), error))
            return false;
        upload->done += piece.size;
        if (upload->on_progress) upload->on_progress(upload->done, upload->total);
    }
    return true;
}

static bool upload_weights(uopd_model *model, const struct safetensors *weights,
                           model_progress *on_progress, struct error *error) {
    struct upload upload = {weights, malloc(MODEL_STAGING_SIZE), 0,
                            batch_file_size_of(&model->file, BUFFER_STORED), on_progress};
    bool ok = upload.staging || fail_memory(error);
    for (uint32_t i = 0; ok && i < model->file.buffer_count; i++)
        if (model->file.buffers[i].kind == BUFFER_STORED)
            ok = upload_buffer(model, i, &upload, error) ||
                 fail_at(error, "weights %s", model->file.weights);
    free(upload.staging);
    return ok && succeeded(uopd_synchronize(model->session), error);
}

/* Takes over `file`. Even on failure, the caller destroys the model. */
static bool create(uopd_session *session, struct batch_file *file, const struct uopd_view *lent,
                   uopd_model **model, struct error *error) {
    if (!session) return fail(error, UOPD_DISCONNECTED, "the session is closed");
    *model = calloc(1, sizeof **model);
    if (!*model) return fail_memory(error);
    session->holders++;
    (*model)->session = session;
    (*model)->holders = 1;
    (*model)->file = *file;
    *file = (struct batch_file){0};
    return instantiate(*model, lent, error);
}

static bool keep_if(bool ok, uopd_model **model) {
    if (ok) return true;
    uopd_model_destroy(*model);
    *model = NULL;
    return false;
}

bool model_load(uopd_session *session, struct batch_file *file, const struct safetensors *weights,
                model_progress *on_progress, uopd_model **model, struct error *error) {
    return keep_if(create(session, file, NULL, model, error) &&
                       upload_weights(*model, weights, on_progress, error),
                   model);
}

enum uopd_status uopd_model_load(uopd_session *session, const char *path, uopd_model **model) {
    struct error error;
    struct batch_file file;
    struct safetensors weights = {.descriptor = -1};
    *model = NULL;
    bool ok = batch_file_read(path, &file, &error) &&
              batch_file_open_weights(&file, path, &weights, &error) &&
              (model_load(session, &file, &weights, NULL, model, &error) ||
               fail_at(&error, "%s", file_label(path)));
    safetensors_close(&weights);
    batch_file_free(&file);
    return conclude(ok, &error);
}

enum uopd_status uopd_model_create(uopd_session *session, const char *json,
                                   const struct uopd_view *buffers, uint32_t buffer_count,
                                   uopd_model **model) {
    struct error error;
    struct batch_file file;
    *model = NULL;
    bool ok = batch_file_parse((struct cursor){json, strlen(json)}, &file, &error) &&
              (buffer_count == file.listed_buffer_count ||
               fail(&error, UOPD_INVALID, "the batch lists %u buffers, but %u views were given",
                    file.listed_buffer_count, buffer_count)) &&
              keep_if(create(session, &file, buffers, model, &error), model);
    batch_file_free(&file);
    return conclude(ok, &error);
}

/* A failure here means that the session has ended, and so has freed everything itself. */
void uopd_model_destroy(uopd_model *model) {
    if (!model || --model->holders) return;
    if (model->batch) uopd_batch_destroy(model->session, model->batch);
    for (uint32_t i = 0; model->programs && i < model->file.program_count; i++)
        if (model->programs[i]) uopd_program_destroy(model->session, model->programs[i]);
    for (uint32_t i = 0; model->buffers && i < model->file.buffer_count; i++)
        if (model->buffers[i].view.buffer && !model->buffers[i].borrowed)
            uopd_buffer_destroy(model->session, model->buffers[i].view.buffer);
    free(model->programs);
    free(model->buffers);
    batch_file_free(&model->file);
    session_let_go(model->session);
    free(model);
}

const struct uopd_model_info *uopd_model_info(const uopd_model *model) {
    return &model->info;
}

/* ---- Running it ---- */

bool model_prepare(const uopd_model *model, const void *const *inputs, struct model_replay *replay,
                   struct error *error) {
    replay->header = (struct wire_replay){.batch = model->batch};
    for (uint32_t i = 0; i < model->info.input_count; i++) {
        const struct uopd_port *port = &model->info.inputs[i];
        if (!inputs[i] && (port->is_integer || port->size))
            return fail(error, UOPD_INVALID, "input \"%s\" is NULL; expected %s", port->name,
                        port_describe(port).text);
        if (!port->is_integer) continue;
        int64_t value = *(const int64_t *)inputs[i];
        if (!port_admits(port, value, error)) return false;
        replay->variables[replay->header.variable_count++] = value;
    }
    return true;
}

void model_write_inputs(const uopd_model *model, const void *const *inputs,
                        struct exchange *exchange) {
    for (uint32_t i = 0; i < model->info.input_count; i++)
        if (model->file.inputs.views[i].size)
            exchange_write(exchange, model->file.inputs.views[i], inputs[i]);
}

static bool check_outputs(const uopd_model *model, void *const *outputs, struct error *error) {
    for (uint32_t i = 0; i < model->info.output_count; i++)
        if (!outputs[i] && model->info.outputs[i].size)
            return fail(error, UOPD_INVALID, "output \"%s\" is NULL; expected room for %s",
                        model->info.outputs[i].name, port_describe(&model->info.outputs[i]).text);
    return true;
}

/* One exchange, so no other thread's inputs can come between these and their outputs. */
enum uopd_status uopd_model_run(uopd_model *model, const void *const *inputs,
                                void *const *outputs) {
    struct error error;
    struct model_replay replay;
    struct exchange exchange;
    if (!model_prepare(model, inputs, &replay, &error) || !check_outputs(model, outputs, &error) ||
        !exchange_begin(&exchange, model->session, &error))
        return conclude(false, &error);
    const struct file_ports *results = &model->file.outputs;
    model_write_inputs(model, inputs, &exchange);
    exchange_request(&exchange, REQUEST_REPLAY, results->count ? 0 : FRAME_ANSWER,
                     model_replay_body(&replay), NO_BODY);
    exchange_read(&exchange, results->views, outputs, results->count);
    return conclude(exchange_finish(&exchange, &error), &error);
}

#include "protocol/client/model.h"

#include <stdlib.h>
#include <string.h>

/* ---- Making a model ---- */

static struct uopd_view *place_ports(const struct instance *instance,
                                     const struct file_ports *ports, uint32_t first) {
    struct uopd_view *views = calloc(ports->count + 1, sizeof *views);
    for (uint32_t i = 0; views && i < ports->count; i++)
        views[i] = instance_place(instance, ports, first, i);
    return views;
}

static bool keeps_state(const struct batch_file *file) {
    for (const struct file_buffer *buffer = file->buffers;
         buffer < file->buffers + file->buffer_count; buffer++)
        if (buffer->is_state && !stream_suffix(buffer->array.name, RANDOM_COUNT)) return true;
    return false;
}

static bool describe(uopd_model *model, struct error *error) {
    const struct instance *instance = model->instance;
    const struct file_entry *entry = model->fit.entry;
    struct uopd_model_info *info = &model->info;
    *info = (struct uopd_model_info){.warning = *instance->warning ? instance->warning : NULL,
                                     .entries = instance->entry_names,
                                     .entry_count = instance->file.entry_count,
                                     .state = instance->file.state.ports,
                                     .state_count = instance->file.state.count,
                                     .pads = instance->file.pads,
                                     .keeps_state = keeps_state(&instance->file)};
    if (!entry) return true;
    info->entry = entry->name;
    info->inputs = model->fit.inputs, info->input_count = entry->inputs.count;
    info->outputs = model->fit.outputs, info->output_count = entry->outputs.count;
    model->inputs = place_ports(instance, &entry->inputs, entry->first_array);
    model->outputs =
        place_ports(instance, &entry->outputs, entry->first_array + entry->inputs.count);
    return (model->inputs && model->outputs) || fail_memory(error);
}

static void free_model(uopd_model *model) {
    free(model->inputs);
    free(model->outputs);
    fit_free(&model->fit);
    instance_let_go(model->instance);
    free(model);
}

bool model_of(struct instance *instance, struct fit *fit, uopd_model **made, struct error *error) {
    *made = NULL;
    if (!instance) return false;
    uopd_model *model = calloc(1, sizeof *model);
    if (!model) return instance_let_go(instance), fail_memory(error);
    model->instance = instance;
    model->holders = 1;
    if (fit) model->fit = *fit, *fit = (struct fit){0};
    bool has_one_entry = !fit && instance->file.entry_count == 1;
    if ((has_one_entry && !fit_whole(instance->file.entries, &model->fit, error)) ||
        !describe(model, error))
        return free_model(model), false;
    *made = model;
    return true;
}

enum uopd_status uopd_model_load(uopd_session *session, const char *path, uopd_model **model) {
    struct error error;
    return conclude(model_of(instance_of_path(session, path, NULL, &error), NULL, model, &error),
                    &error);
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
              model_of(instance_borrow(session, &file, buffers, &error), NULL, model, &error);
    batch_file_free(&file);
    return conclude(ok, &error);
}

static struct instance *held(struct instance *instance) {
    instance->holders++;
    return instance;
}

enum uopd_status uopd_model_entry(uopd_model *model, const char *name, uopd_model **chosen) {
    struct error error;
    const struct file_entry *entry;
    struct fit fit = {0};
    *chosen = NULL;
    bool ok = entry_find(&model->instance->file, name, &entry, &error) &&
              fit_whole(entry, &fit, &error) &&
              model_of(held(model->instance), &fit, chosen, &error);
    fit_free(&fit);
    return conclude(ok, &error);
}

enum uopd_status uopd_model_fit(uopd_model *model, const struct uopd_port *inputs,
                                uint32_t input_count, uopd_model **chosen) {
    struct error error;
    struct fit fit;
    *chosen = NULL;
    bool ok =
        fit_inputs(&model->instance->file, model->fit.entry, inputs, input_count, &fit, &error) &&
        model_of(held(model->instance), &fit, chosen, &error);
    fit_free(&fit);
    return conclude(ok, &error);
}

void uopd_model_destroy(uopd_model *model) {
    if (model && !--model->holders) free_model(model);
}

const struct uopd_model_info *uopd_model_info(const uopd_model *model) {
    return &model->info;
}

/* ---- Running it ---- */

bool model_prepare(const uopd_model *model, const void *const *inputs, struct model_replay *replay,
                   struct error *error) {
    if (!model_has_entry(model, error)) return false;
    replay->header =
        (struct wire_replay){.batch = instance_batch(model->instance, model->fit.entry)};
    for (uint32_t i = 0; i < model->info.input_count; i++) {
        const struct uopd_port *port = &model->info.inputs[i];
        if (!inputs[i] && (port->is_integer || port->size))
            return fail(error, UOPD_INVALID, "input \"%s\" is NULL; expected %s", port->name,
                        port_describe(port).text);
        if (!port->is_integer) continue;
        int64_t value = *(const int64_t *)inputs[i];
        if (!port_admits(port, value, error)) return false;
        replay->variables[model->inputs[i].input] = value;
        replay->header.variable_count++;
    }
    return true;
}

bool model_begin_call(const uopd_model *model, const void *const *inputs, struct exchange *exchange,
                      struct error *error) {
    if (!exchange_begin(exchange, model->instance->session, error)) return false;
    exchange->first_flags = FRAME_CALL;
    if (model->fit.entry->changes_state) exchange->tears = &model->instance->tears;
    for (uint32_t i = 0; i < model->info.input_count; i++)
        if (model->inputs[i].size) exchange_write(exchange, model->inputs[i], inputs[i]);
    return true;
}

void model_end_call(const uopd_model *model, const struct exchange *exchange) {
    if (exchange->tears && !exchange->done && !model->instance->abandoned)
        model->instance->abandoned = exchange->first;
}

static bool check_outputs(const uopd_model *model, void *const *outputs, struct error *error) {
    for (uint32_t i = 0; i < model->info.output_count; i++)
        if (!outputs[i] && model->info.outputs[i].size)
            return fail(error, UOPD_INVALID, "output \"%s\" is NULL; expected room for %s",
                        model->info.outputs[i].name, port_describe(&model->info.outputs[i]).text);
    return true;
}

/* One exchange, so no other thread's inputs can come between these and their outputs. */
static bool run(const uopd_model *model, const struct model_replay *replay,
                const void *const *inputs, void *const *outputs, struct error *error) {
    struct exchange exchange;
    uint32_t count = model->info.output_count;
    if (!model_begin_call(model, inputs, &exchange, error)) return false;
    exchange_request(&exchange, REQUEST_REPLAY, count ? 0 : FRAME_ANSWER, model_replay_body(replay),
                     NO_BODY);
    exchange_read(&exchange, model->outputs, outputs, count);
    if (!exchange_wait(&exchange)) model_end_call(model, &exchange);
    return exchange_finish(&exchange, error);
}

/* Zeros for each port, or NULL. It is one allocation. */
static void **room_for(const struct file_ports *ports) {
    size_t table = (ports->count + 1) * sizeof(void *), size = table;
    for (uint32_t i = 0; i < ports->count; i++) size += ports->ports[i].size;
    void **room = calloc(1, size);
    for (uint32_t i = 0; room && i < ports->count; table += ports->ports[i++].size)
        room[i] = (char *)room + table;
    return room;
}

static bool run_padded(const uopd_model *model, const struct model_replay *replay,
                       const void *const *inputs, void *const *outputs, struct error *error) {
    const struct fit *fit = &model->fit;
    const struct file_ports *taken = &fit->entry->inputs, *given = &fit->entry->outputs;
    void **whole_inputs = room_for(taken), **whole_outputs = room_for(given);
    bool ok = (whole_inputs && whole_outputs) || fail_memory(error);
    for (uint32_t i = 0; ok && i < taken->count; i++)
        copy_corner(&taken->ports[i], whole_inputs[i], &fit->inputs[i], inputs[i]);
    ok = ok && run(model, replay, (const void *const *)whole_inputs, whole_outputs, error);
    for (uint32_t i = 0; ok && i < given->count; i++)
        copy_corner(&fit->outputs[i], outputs[i], &given->ports[i], whole_outputs[i]);
    free(whole_inputs);
    free(whole_outputs);
    return ok;
}

enum uopd_status uopd_model_run(uopd_model *model, const void *const *inputs,
                                void *const *outputs) {
    struct error error;
    struct model_replay replay;
    return conclude(
        model_prepare(model, inputs, &replay, &error) && check_outputs(model, outputs, &error) &&
            (model->fit.padded ? run_padded : run)(model, &replay, inputs, outputs, &error),
        &error);
}

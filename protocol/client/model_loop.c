/* Loops on the device.
 *
 * A loop is sent in stretches: LOOP requests short enough that all of their rounds may wait in host
 * memory. So any thread that waits can drain the link, and a slow reader holds back only the next
 * stretch of its own loop. The client follows each round's inputs itself, and a stretch starts by
 * writing them, so other runs of the model may come between two stretches. The daemon ends a
 * stretch early for any request behind it, so none waits for more than a round. */
#include <stdlib.h>
#include <string.h>

#include "protocol/client/model.h"

enum { STRETCH_ROUNDS = 1024, STRETCH_BYTES = 4 << 20 };

struct uopd_loop {
    uopd_model *model;
    struct uopd_loop_options options; /* with arrays of its own, and the rounds that remain */
    void **inputs, **outputs;         /* of the next round, and of the last */
    uint64_t round_size;
    bool by_calls; /* each round is a plain run */

    struct exchange stretch;
    bool in_stretch;
    uint64_t awaited;      /* rounds of the stretch that are not yet handed out */
    uint64_t cancels;      /* the session's, when the stretch began */
    struct replies rounds; /* taken from the stretch; `count` are still unread */
    struct cursor unread;
};

/* ---- Options ---- */

static bool check_feed(const struct fit *fit, const struct uopd_feed *feed, struct error *error) {
    if (feed->input >= fit->entry->inputs.count || feed->output >= fit->entry->outputs.count)
        return fail(error, UOPD_INVALID, "a feed names a port that the model does not have");
    const struct uopd_port *input = &fit->inputs[feed->input];
    const struct uopd_port *output = &fit->outputs[feed->output];
    return (!input->is_integer && input->size == output->size &&
            strcmp(input->dtype, output->dtype) == 0) ||
           fail(error, UOPD_INVALID,
                "output \"%s\" (%s) cannot feed input \"%s\" (%s): "
                "both must be arrays of one dtype and size",
                output->name, port_describe(output).text, input->name, port_describe(input).text);
}

static bool check_advance(const struct fit *fit, const struct uopd_advance *advance,
                          struct error *error) {
    if (advance->input >= fit->entry->inputs.count)
        return fail(error, UOPD_INVALID, "an advance names an input that the model does not have");
    const struct uopd_port *input = &fit->inputs[advance->input];
    return input->is_integer ||
           fail(error, UOPD_INVALID, "input \"%s\" (%s) cannot advance: only integer inputs do",
                input->name, port_describe(input).text);
}

static bool check_stops(const struct fit *fit, const struct uopd_loop_options *options,
                        struct error *error) {
    if (options->stop_output >= fit->entry->outputs.count)
        return fail(error, UOPD_INVALID, "the stop names an output that the model does not have");
    const struct uopd_port *output = &fit->outputs[options->stop_output];
    enum dtype dtype = dtype_named(output->dtype);
    if (dtype_is_float(dtype) || output->size != dtype_info[dtype].size)
        return fail(error, UOPD_INVALID,
                    "output \"%s\" (%s) cannot stop a loop: that takes one integer or bool",
                    output->name, port_describe(output).text);
    for (uint32_t i = 0; i < options->stop_count; i++)
        if (!dtype_holds(dtype, options->stops[i]))
            return fail(error, UOPD_INVALID, "output \"%s\" (%s) can never be the stop value %ld",
                        output->name, output->dtype, options->stops[i]);
    return true;
}

static bool changes_twice(const struct uopd_loop_options *options, uint32_t input) {
    uint64_t changes = 0;
    for (uint32_t i = 0; i < options->feed_count; i++) changes += options->feeds[i].input == input;
    for (uint32_t i = 0; i < options->advance_count; i++)
        changes += options->advances[i].input == input;
    return changes > 1;
}

bool loop_check(const struct fit *fit, const struct uopd_loop_options *options,
                struct error *error) {
    for (uint32_t i = 0; i < options->feed_count; i++)
        if (!check_feed(fit, &options->feeds[i], error)) return false;
    for (uint32_t i = 0; i < options->advance_count; i++)
        if (!check_advance(fit, &options->advances[i], error)) return false;
    for (uint32_t i = 0; i < fit->entry->inputs.count; i++)
        if (changes_twice(options, i))
            return fail(error, UOPD_INVALID, "input \"%s\" is fed or advanced twice",
                        fit->inputs[i].name);
    return !options->stop_count || check_stops(fit, options, error);
}

static int64_t step_of(const uopd_loop *loop, uint32_t input) {
    for (uint32_t i = 0; i < loop->options.advance_count; i++)
        if (loop->options.advances[i].input == input) return loop->options.advances[i].step;
    return 0;
}

/* ---- Stretches ---- */

/* It ends before an integer leaves its range, so that the next one's start reports that. */
static uint64_t stretch_length(const uopd_loop *loop) {
    uint64_t length = MIN(STRETCH_ROUNDS, STRETCH_BYTES / MAX(loop->round_size, 1));
    for (uint32_t i = 0; i < loop->options.advance_count; i++) {
        const struct uopd_advance *advance = &loop->options.advances[i];
        const struct uopd_port *port = &loop->model->info.inputs[advance->input];
        uint64_t value = *(const uint64_t *)loop->inputs[advance->input];
        uint64_t step = (uint64_t)advance->step, further = length;
        if (advance->step > 0) further = ((uint64_t)port->most - value) / step;
        if (advance->step < 0) further = (value - (uint64_t)port->least) / -step;
        if (further < length) length = further + 1;
    }
    return MIN(length, loop->options.rounds);
}

/* Appends the arrays that follow a wire_loop, and fills in their counts. */
static void encode_arrays(const uopd_loop *loop, const struct model_replay *replay,
                          struct wire_loop *header, struct bytes *wire) {
    const struct uopd_loop_options *options = &loop->options;
    const uopd_model *model = loop->model;
    header->output_count = model->info.output_count;
    bytes_append(wire, model->outputs, header->output_count * sizeof *model->outputs);
    for (uint32_t i = 0; i < options->feed_count; i++) {
        struct uopd_view ends[] = {model->inputs[options->feeds[i].input],
                                   model->outputs[options->feeds[i].output]};
        if (memcmp(&ends[0], &ends[1], sizeof *ends) == 0) continue; /* updated in place */
        bytes_append(wire, ends, sizeof ends);
        header->feed_count++;
    }
    for (; header->stop_count < options->stop_count; header->stop_count++) {
        uint64_t stop = 0;
        header->stop_size = (uint32_t)model->outputs[options->stop_output].size;
        memcpy(&stop, &options->stops[header->stop_count], header->stop_size);
        bytes_append(wire, &stop, sizeof stop);
    }
    for (uint32_t i = 0; options->stop_count && i < options->stop_output; i++)
        header->stop_offset += (uint32_t)model->outputs[i].size;
    bytes_append(wire, replay, model_replay_body(replay).size);
    int64_t steps[BATCH_FILE_MAX_INTEGERS];
    for (uint32_t i = 0; i < model->info.input_count; i++)
        if (model->info.inputs[i].is_integer) steps[model->inputs[i].input] = step_of(loop, i);
    bytes_append(wire, steps, replay->header.variable_count * sizeof *steps);
}

static bool begin_stretch(uopd_loop *loop, struct error *error) {
    const void *const *inputs = (const void *const *)loop->inputs;
    struct model_replay replay;
    if (!model_prepare(loop->model, inputs, &replay, error)) return false;
    struct wire_loop header = {.rounds = stretch_length(loop)};
    struct bytes arrays = {0};
    encode_arrays(loop, &replay, &header, &arrays);
    loop->in_stretch = (!arrays.failed || fail_memory(error)) &&
                       model_begin_call(loop->model, inputs, &loop->stretch, error);
    if (loop->in_stretch) {
        loop->stretch.looping = loop->model;
        loop->awaited = header.rounds;
        loop->cancels = loop->stretch.session->cancels;
        exchange_request(&loop->stretch, REQUEST_LOOP, FRAME_ANSWER, BODY_OF(header),
                         BODY_IN(arrays));
        exchange_detach(&loop->stretch);
    }
    bytes_free(&arrays);
    return loop->in_stretch;
}

/* A round that changes state is never cut short. */
static void end_stretch(uopd_loop *loop) {
    if (!loop->in_stretch) return;
    exchange_stop(&loop->stretch,
                  loop->model->fit.entry->changes_state ? REQUEST_SYNCHRONIZE : REQUEST_CANCEL);
    model_end_call(loop->model, &loop->stretch);
    loop->in_stretch = false;
}

/* Waits until there are unread rounds, or the stretch is over. */
static bool take_rounds(uopd_loop *loop, struct error *error) {
    if (!exchange_take(&loop->stretch, &loop->rounds, error)) return false;
    loop->unread = BODY_IN(loop->rounds.bytes);
    if (!loop->rounds.count) end_stretch(loop);
    return loop->unread.size == loop->rounds.count * loop->round_size ||
           fail(error, UOPD_DEVICE, "the daemon sent a round of the wrong size");
}

/* ---- Rounds ---- */

static bool fetch_round(uopd_loop *loop, struct error *error) {
    const struct uopd_model_info *info = &loop->model->info;
    if (loop->by_calls)
        return succeeded(
            uopd_model_run(loop->model, (const void *const *)loop->inputs, loop->outputs), error);
    while (!loop->rounds.count) {
        if (!(loop->in_stretch || begin_stretch(loop, error)) || !take_rounds(loop, error))
            return false;
        if (!loop->in_stretch && loop->stretch.session->cancels != loop->cancels)
            return fail(error, UOPD_CANCELLED, "the client cancelled it");
    }
    loop->rounds.count--;
    loop->awaited--;
    for (uint32_t i = 0; i < info->output_count; i++)
        if (info->outputs[i].size)
            cursor_read(&loop->unread, loop->outputs[i], info->outputs[i].size);
    return true;
}

/* Does to our copy of the inputs what the daemon does to its own. */
static void follow_round(uopd_loop *loop) {
    struct uopd_loop_options *options = &loop->options;
    const struct uopd_port *outputs = loop->model->info.outputs;
    options->rounds--;
    for (uint32_t i = 0; i < options->stop_count; i++)
        if (memcmp(loop->outputs[options->stop_output], &options->stops[i],
                   outputs[options->stop_output].size) == 0)
            options->rounds = 0;
    for (const struct uopd_feed *feed = options->feeds; feed < options->feeds + options->feed_count;
         feed++)
        memcpy(loop->inputs[feed->input], loop->outputs[feed->output], outputs[feed->output].size);
    for (uint32_t i = 0; i < options->advance_count; i++)
        *(uint64_t *)loop->inputs[options->advances[i].input] +=
            (uint64_t)options->advances[i].step;
}

enum uopd_status uopd_loop_next(uopd_loop *loop, const void *const **outputs) {
    struct error error;
    *outputs = NULL;
    if (!loop->options.rounds)
        return conclude(!loop->in_stretch || take_rounds(loop, &error), &error);
    if (!fetch_round(loop, &error)) {
        loop->options.rounds = 0;
        loop->stretch.ahead_of = 0;
        return conclude(false, &error);
    }
    follow_round(loop);
    loop->stretch.ahead_of = loop->awaited && loop->options.rounds ? pthread_self() : 0;
    *outputs = (const void *const *)loop->outputs;
    return UOPD_OK;
}

/* ---- Making and ending a loop ---- */

/* Zeros if `data` is NULL. A failure clears `ok`. */
static void *duplicate(const void *data, size_t size, bool *ok) {
    void *copy = calloc(1, size + 1);
    if (copy && data) memcpy(copy, data, size);
    *ok &= copy != NULL;
    return copy;
}

static bool is_fed(const struct uopd_loop_options *options, uint32_t input) {
    for (uint32_t i = 0; i < options->feed_count; i++)
        if (options->feeds[i].input == input) return true;
    return false;
}

/* On the device an input that is not fed is written only once, and the feeds have no order. */
static bool inputs_may_be_disturbed(const uopd_loop *loop) {
    const struct file_ports *inputs = &loop->model->fit.entry->inputs;
    for (uint32_t i = 0; i < inputs->count; i++) {
        const struct uopd_view *view = &inputs->views[i];
        if (!view->buffer) continue;
        if (!is_fed(&loop->options, i) &&
            (loop->model->instance->file.buffers[view->buffer - 1].uses & USED_BY_WRITER))
            return true;
    }
    return entry_inputs_overlap(loop->model->fit.entry);
}

static bool fill(uopd_loop *loop, const void *const *inputs,
                 const struct uopd_loop_options *given) {
    const struct uopd_model_info *info = &loop->model->info;
    struct uopd_loop_options *options = &loop->options;
    bool ok = true;
    *options = *given;
    options->feeds = duplicate(given->feeds, given->feed_count * sizeof *given->feeds, &ok);
    options->advances =
        duplicate(given->advances, given->advance_count * sizeof *given->advances, &ok);
    options->stops = duplicate(given->stops, given->stop_count * sizeof *given->stops, &ok);
    loop->inputs = duplicate(NULL, info->input_count * sizeof(void *), &ok);
    loop->outputs = duplicate(NULL, info->output_count * sizeof(void *), &ok);
    for (uint32_t i = 0; ok && i < info->input_count; i++)
        loop->inputs[i] = duplicate(inputs[i], info->inputs[i].size, &ok);
    for (uint32_t i = 0; ok && i < info->output_count; i++) {
        loop->outputs[i] = duplicate(NULL, info->outputs[i].size, &ok);
        loop->round_size += info->outputs[i].size;
    }
    /* A round too large for one frame takes far longer than the trip that a plain run adds. */
    loop->by_calls = ok && (loop->round_size > WIRE_MAX_DATA || loop->model->fit.padded ||
                            inputs_may_be_disturbed(loop));
    return ok;
}

enum uopd_status uopd_loop_create(uopd_model *model, const void *const *inputs,
                                  const struct uopd_loop_options *options, uopd_loop **created) {
    struct error error;
    struct model_replay replay;
    *created = NULL;
    if (!model_has_entry(model, &error) || !loop_check(&model->fit, options, &error) ||
        !model_prepare(model, inputs, &replay, &error))
        return conclude(false, &error);
    uopd_loop *loop = calloc(1, sizeof *loop);
    if (!loop) return conclude(fail_memory(&error), &error);
    model->holders++;
    loop->model = model;
    if (!fill(loop, inputs, options)) {
        uopd_loop_destroy(loop);
        return conclude(fail_memory(&error), &error);
    }
    *created = loop;
    return UOPD_OK;
}

void uopd_loop_destroy(uopd_loop *loop) {
    if (!loop) return;
    end_stretch(loop);
    const struct uopd_model_info *info = &loop->model->info;
    for (uint32_t i = 0; loop->inputs && i < info->input_count; i++) free(loop->inputs[i]);
    for (uint32_t i = 0; loop->outputs && i < info->output_count; i++) free(loop->outputs[i]);
    free(loop->inputs);
    free(loop->outputs);
    free((void *)loop->options.feeds);
    free((void *)loop->options.advances);
    free((void *)loop->options.stops);
    bytes_free(&loop->rounds.bytes);
    uopd_model_destroy(loop->model);
    free(loop);
}

enum uopd_status uopd_model_loop(uopd_model *model, const void *const *inputs,
                                 const struct uopd_loop_options *options,
                                 int (*on_round)(void *context, const void *const *outputs),
                                 void *context) {
    uopd_loop *loop;
    const void *const *outputs;
    enum uopd_status status = uopd_loop_create(model, inputs, options, &loop);
    while (loop && !(status = uopd_loop_next(loop, &outputs)) && outputs)
        if (on_round(context, outputs)) break;
    uopd_loop_destroy(loop);
    return status;
}

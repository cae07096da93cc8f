#include "daemon/cli/job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/cli/npy.h"
#include "protocol/base/files.h"
#include "protocol/client/model.h"

static bool parse_integer(const char *text, int64_t *value, struct error *error) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return (!errno && end != text && !*end) ||
           fail(error, UOPD_INVALID, "expected a whole number, found \"%.60s\"", text);
}

static bool find_input(const struct job *job, const char *name, uint32_t *index,
                       struct error *error) {
    return port_find(job->file.inputs.ports, job->file.inputs.count, "input", name, index, error);
}

static bool find_output(const struct job *job, const char *name, uint32_t *index,
                        struct error *error) {
    const struct file_ports *outputs = &job->file.outputs;
    return port_find(outputs->ports, outputs->count, "output", name, index, error);
}

/* The limit leaves room for an array of the wrong shape, which deserves the better message. */
static bool read_array(const char *path, const struct uopd_port *port, void *data,
                       struct error *error) {
    struct bytes content = {0};
    struct npy npy;
    bool ok = file_read(path, 8 * port->size + (1U << 30), &content, error) &&
              npy_parse(BODY_IN(content), &npy, error) && npy_extract(&npy, port, data, error);
    bytes_free(&content);
    return ok || fail_at(error, "%s", file_label(path));
}

static bool bind_input(struct job *job, const struct binding *binding, struct error *error) {
    uint32_t index;
    if (!find_input(job, binding->name, &index, error)) return false;
    const struct uopd_port *port = &job->file.inputs.ports[index];
    if (job->inputs[index])
        return fail(error, UOPD_INVALID, "input \"%s\" is given twice", port->name);
    void *data = job->inputs[index] = malloc(port->size + 1);
    if (!data) return fail_memory(error);
    bool ok = port->is_integer ? parse_integer(binding->value, data, error)
                               : read_array(binding->value, port, data, error);
    return ok || fail_at(error, "input \"%s\"", port->name);
}

static bool bind_output(struct job *job, const struct binding *binding, struct error *error) {
    uint32_t index;
    if (!find_output(job, binding->name, &index, error)) return false;
    if (job->output_paths[index])
        return fail(error, UOPD_INVALID, "output \"%s\" is given twice", binding->name);
    job->output_paths[index] = binding->value;
    return true;
}

static bool bind_feed(struct job *job, const struct binding *binding, struct error *error) {
    struct uopd_feed feed;
    if (!find_input(job, binding->name, &feed.input, error) ||
        !find_output(job, binding->value, &feed.output, error))
        return false;
    bytes_append(&job->feeds, &feed, sizeof feed);
    job->loop.feed_count++;
    return true;
}

static bool bind_advance(struct job *job, const struct binding *binding, struct error *error) {
    uint32_t input;
    int64_t step;
    if (!find_input(job, binding->name, &input, error)) return false;
    if (!parse_integer(binding->value, &step, error)) return fail_at(error, "--advance");
    bytes_append(&job->advances, &(struct uopd_advance){input, step}, sizeof(struct uopd_advance));
    job->loop.advance_count++;
    return true;
}

static bool bind_stop(struct job *job, const struct binding *binding, struct error *error) {
    uint32_t output;
    int64_t value;
    if (!find_output(job, binding->name, &output, error)) return false;
    if (!parse_integer(binding->value, &value, error)) return fail_at(error, "--stop");
    if (job->loop.stop_count++ && output != job->loop.stop_output)
        return fail(error, UOPD_INVALID, "every --stop must name the same output");
    job->loop.stop_output = output;
    bytes_append(&job->stops, &value, sizeof value);
    return true;
}

static bool apply(struct job *job, const struct binding *binding, struct error *error) {
    switch (binding->kind) {
    case BIND_IN: return bind_input(job, binding, error);
    case BIND_OUT: return bind_output(job, binding, error);
    case BIND_FEED: return bind_feed(job, binding, error);
    case BIND_ADVANCE: return bind_advance(job, binding, error);
    default: return bind_stop(job, binding, error);
    }
}

static bool allocate(struct job *job, struct error *error) {
    const struct file_ports *outputs = &job->file.outputs;
    job->inputs = calloc(job->file.inputs.count + 1, sizeof *job->inputs);
    job->outputs = calloc(outputs->count + 1, sizeof *job->outputs);
    job->output_paths = calloc(outputs->count + 1, sizeof *job->output_paths);
    bool ok = job->inputs && job->outputs && job->output_paths;
    for (uint32_t i = 0; ok && i < outputs->count; i++)
        ok = (job->outputs[i] = calloc(1, outputs->ports[i].size + 1)) != NULL;
    return ok || fail_memory(error);
}

static bool check_complete(struct job *job, struct error *error) {
    for (uint32_t i = 0; i < job->file.inputs.count; i++) {
        const struct uopd_port *port = &job->file.inputs.ports[i];
        if (!job->inputs[i])
            return fail(error, UOPD_INVALID, "input \"%s\" (%s) is missing; add --in %s=%s",
                        port->name, port_describe(port).text, port->name,
                        port->is_integer ? "NUMBER" : "FILE.npy");
        if (port->is_integer && !port_admits(port, *(int64_t *)job->inputs[i], error)) return false;
    }
    if (job->feeds.failed || job->advances.failed || job->stops.failed) return fail_memory(error);
    job->loop.feeds = (const struct uopd_feed *)job->feeds.data;
    job->loop.advances = (const struct uopd_advance *)job->advances.data;
    job->loop.stops = (const int64_t *)job->stops.data;
    return loop_check(&job->file, &job->loop, error);
}

bool job_prepare(struct job *job, const char *path, const struct binding *bindings, size_t count,
                 struct error *error) {
    *job = (struct job){.weights.descriptor = -1};
    if (!batch_file_read(path, &job->file, error) ||
        !batch_file_open_weights(&job->file, path, &job->weights, error))
        return false;
    job->input_count = job->file.inputs.count;
    job->output_count = job->file.outputs.count;
    bool ok = allocate(job, error);
    for (size_t i = 0; ok && i < count; i++) ok = apply(job, &bindings[i], error);
    return (ok && check_complete(job, error)) || fail_at(error, "%s", file_label(path));
}

void job_free(struct job *job) {
    for (uint32_t i = 0; job->inputs && i < job->input_count; i++) free(job->inputs[i]);
    for (uint32_t i = 0; job->outputs && i < job->output_count; i++) free(job->outputs[i]);
    free(job->inputs);
    free(job->outputs);
    free(job->output_paths);
    bytes_free(&job->feeds);
    bytes_free(&job->advances);
    bytes_free(&job->stops);
    safetensors_close(&job->weights);
    batch_file_free(&job->file);
}

/* The path may be a pipe or a device, so it is written in place. */
static bool write_array(const char *path, const struct uopd_port *port, const void *data,
                        struct error *error) {
    struct bytes start = {0};
    npy_begin(port, &start);
    FILE *stream = start.failed ? NULL : strcmp(path, "-") == 0 ? stdout : fopen(path, "we");
    bool ok = stream && fwrite(start.data, 1, start.size, stream) == start.size &&
              fwrite(data, 1, port->size, stream) == port->size;
    if (stream) ok &= (stream == stdout ? fflush : fclose)(stream) == 0;
    if (!ok) error_set(error, UOPD_INVALID, "%s: cannot write it: %m", path);
    bytes_free(&start);
    return ok;
}

bool job_write_outputs(const struct job *job, const struct uopd_model_info *info,
                       struct error *error) {
    for (uint32_t i = 0; i < info->output_count; i++)
        if (job->output_paths[i] &&
            !write_array(job->output_paths[i], &info->outputs[i], job->outputs[i], error))
            return false;
    return true;
}

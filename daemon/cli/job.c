#include "daemon/cli/job.h"

#include <stdlib.h>

#include "protocol/client/model.h"

static bool find_input(const struct job *job, const char *name, uint32_t *index,
                       struct error *error) {
    return port_find(job->inputs.fit.inputs, job->inputs.count, "input", name, index, error);
}

static bool find_output(const struct job *job, const char *name, uint32_t *index,
                        struct error *error) {
    return port_find(job->inputs.fit.outputs, job->output_count, "output", name, index, error);
}

bool job_spares(const struct job *job, const char *path, const char *what, struct error *error) {
    for (const struct job_output *output = job->outputs; output < job->outputs + job->output_count;
         output++)
        if (output->destination && destination_replaces(output->destination, path))
            return fail(error, UOPD_INVALID,
                        "output \"%s\" would replace %s, which is %s; choose another file",
                        output->array.name, output->destination->path, what);
    return true;
}

static bool assign_output(struct job *job, const struct assignment *assignment,
                          struct error *error) {
    uint32_t index;
    if (!find_output(job, assignment->name, &index, error)) return false;
    struct job_output *output = &job->outputs[index];
    if (output->destination)
        return fail(error, UOPD_INVALID, "output \"%s\" is given twice", assignment->name);
    if (!job_spares(job, assignment->value, "another output's", error)) return false;
    if (!(output->destination = calloc(1, sizeof *output->destination))) return fail_memory(error);
    output->destination->path = assignment->value;
    if (job->inputs.runs && !port_stack(&output->array, job->inputs.runs, error)) return false;
    return destination_open(output->destination, error);
}

static bool assign_feed(struct job *job, const struct assignment *assignment, struct error *error) {
    struct uopd_feed feed;
    if (!find_input(job, assignment->name, &feed.input, error) ||
        !find_output(job, assignment->value, &feed.output, error))
        return false;
    bytes_append(&job->feeds, &feed, sizeof feed);
    job->loop.feed_count++;
    return true;
}

static bool assign_advance(struct job *job, const struct assignment *assignment,
                           struct error *error) {
    uint32_t input;
    int64_t step;
    if (!find_input(job, assignment->name, &input, error)) return false;
    if (!parse_integer(assignment->value, &step, error)) return fail_at(error, "--advance");
    bytes_append(&job->advances, &(struct uopd_advance){input, step}, sizeof(struct uopd_advance));
    job->loop.advance_count++;
    return true;
}

static bool assign_stop(struct job *job, const struct assignment *assignment, struct error *error) {
    uint32_t output;
    int64_t value;
    if (!find_output(job, assignment->name, &output, error)) return false;
    if (!parse_integer(assignment->value, &value, error)) return fail_at(error, "--stop");
    if (job->loop.stop_count++ && output != job->loop.stop_output)
        return fail(error, UOPD_INVALID, "every --stop must name the same output");
    job->loop.stop_output = output;
    bytes_append(&job->stops, &value, sizeof value);
    return true;
}

static bool apply(struct job *job, const struct assignment *assignment, struct error *error) {
    switch (assignment->kind) {
    case ASSIGN_OUT: return assign_output(job, assignment, error);
    case ASSIGN_FEED: return assign_feed(job, assignment, error);
    case ASSIGN_ADVANCE: return assign_advance(job, assignment, error);
    case ASSIGN_STOP: return assign_stop(job, assignment, error);
    default: return true;
    }
}

static bool list_outputs(struct job *job, struct error *error) {
    uint32_t count = job->inputs.fit.entry->outputs.count;
    job->outputs = calloc(count + 1, sizeof *job->outputs);
    job->targets = calloc(count + 1, sizeof *job->targets);
    job->sources = calloc(job->inputs.count + 1, sizeof *job->sources);
    if (!job->outputs || !job->targets || !job->sources) return fail_memory(error);
    for (; job->output_count < count; job->output_count++)
        job->outputs[job->output_count].array = job->inputs.fit.outputs[job->output_count];
    return true;
}

static bool complete(struct job *job, struct error *error) {
    bool ok = !job->feeds.failed && !job->advances.failed && !job->stops.failed;
    for (uint32_t i = 0; ok && i < job->output_count; i++)
        ok = (job->outputs[i].data = calloc(1, job->outputs[i].array.size + 1)) != NULL;
    if (!ok) return fail_memory(error);
    job_select(job, 0);
    job->loop.feeds = (const struct uopd_feed *)job->feeds.data;
    job->loop.advances = (const struct uopd_advance *)job->advances.data;
    job->loop.stops = (const int64_t *)job->stops.data;
    return loop_check(&job->inputs.fit, &job->loop, error);
}

bool job_prepare(struct job *job, const struct batch_file *file, const char *entry,
                 struct assignment *assignments, size_t count, struct error *error) {
    *job = (struct job){0};
    for (size_t i = 0; i < count; i++) assignment_cut(&assignments[i], file);
    bool ok = inputs_read(&job->inputs, file, entry, assignments, count, error) &&
              list_outputs(job, error);
    for (size_t i = 0; ok && i < count; i++) ok = apply(job, &assignments[i], error);
    return ok && inputs_check(&job->inputs, error) && complete(job, error);
}

void job_select(struct job *job, uint64_t run) {
    for (uint32_t i = 0; i < job->inputs.count; i++)
        job->sources[i] = job->inputs.data[i] + run * job->inputs.steps[i];
    for (uint32_t i = 0; i < job->output_count; i++) {
        const struct job_output *output = &job->outputs[i];
        uint64_t step = output->destination ? output->array.size / MAX(job->inputs.runs, 1) : 0;
        job->targets[i] = output->data + run * step;
    }
}

void job_free(struct job *job) {
    for (uint32_t i = 0; i < job->output_count; i++) {
        if (job->outputs[i].destination) destination_close(job->outputs[i].destination);
        free(job->outputs[i].destination);
        free(job->outputs[i].data);
    }
    free(job->outputs);
    free(job->sources);
    free(job->targets);
    bytes_free(&job->feeds);
    bytes_free(&job->advances);
    bytes_free(&job->stops);
    inputs_free(&job->inputs);
}

bool job_write_outputs(const struct job *job, struct error *error) {
    const struct job_output *end = job->outputs + job->output_count;
    for (const struct job_output *output = job->outputs; output < end; output++)
        if (output->destination &&
            !destination_write(output->destination, &output->array, output->data, error))
            return false;
    for (const struct job_output *output = job->outputs; output < end; output++)
        if (output->destination && !destination_commit(output->destination, error)) return false;
    return true;
}

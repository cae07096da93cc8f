/* A job: the inputs, outputs and loop options that a command line gives a model.
 *
 * All of it is read and checked before anything runs. */
#ifndef UOPD_JOB_H
#define UOPD_JOB_H

#include "daemon/cli/destination.h"
#include "daemon/cli/inputs.h"

struct job_output {
    struct uopd_port array; /* with --each, those of all runs */
    char *data;
    struct destination *destination; /* NULL for an output that is printed */
};

struct job {
    struct inputs inputs;
    uint32_t output_count;
    struct job_output *outputs;
    const void **sources; /* for one run */
    void **targets;
    struct bytes feeds, advances, stops;
    struct uopd_loop_options loop; /* all but its rounds */
};

/* `entry` may be NULL. Whatever this returns, the caller later frees the job. */
bool job_prepare(struct job *job, const struct batch_file *file, const char *entry,
                 struct assignment *assignments, size_t count, struct error *error);
void job_free(struct job *job);

/* Fails if some output would replace the file at `path`, which is `what`. */
bool job_spares(const struct job *job, const char *path, const char *what, struct error *error);

/* Points `sources` and `targets` at the arrays of the nth run. */
void job_select(struct job *job, uint64_t run);

/* Writes the outputs that have destinations: all of them, or as far as can be helped, none. */
bool job_write_outputs(const struct job *job, struct error *error);

#endif

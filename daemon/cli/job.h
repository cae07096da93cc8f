/* A job: a batch file, with the inputs and loop options that a command line gives it.
 *
 * All of it is read and checked before a daemon is asked for anything. */
#ifndef UOPD_JOB_H
#define UOPD_JOB_H

#include "protocol/format/batch_file.h"

enum { EXIT_BAD_INPUT = 3, EXIT_NO_DAEMON = 4 };

/* An option of the form NAME=VALUE. */
enum binding_kind {
    BIND_IN = 'i',
    BIND_OUT = 'o',
    BIND_FEED = 'f',
    BIND_ADVANCE = 'a',
    BIND_STOP = 'x'
};
struct binding {
    enum binding_kind kind;
    const char *name, *value;
};

struct job {
    struct batch_file file;
    struct safetensors weights;
    uint32_t input_count, output_count;
    void **inputs, **outputs;  /* memory for each port */
    const char **output_paths; /* NULL for an output that is printed */
    struct bytes feeds, advances, stops;
    struct uopd_loop_options loop; /* all but its rounds */
};

/* Whatever this returns, the caller later frees the job. */
bool job_prepare(struct job *job, const char *path, const struct binding *bindings, size_t count,
                 struct error *error);
void job_free(struct job *job);

/* Writes the outputs that have paths as .npy files. */
bool job_write_outputs(const struct job *job, const struct uopd_model_info *info,
                       struct error *error);

#endif

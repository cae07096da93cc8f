/* A model: a batch file whose buffers, programs and batch exist in a session. */
#ifndef UOPD_MODEL_H
#define UOPD_MODEL_H

#include "protocol/client/exchange.h"
#include "protocol/format/batch_file.h"

enum { MODEL_STAGING_SIZE = 4 << 20 }; /* how much of the weights is on the host at once */

struct model_buffer {
    struct uopd_view view;
    bool borrowed;
};

/* Nothing but `holders` changes once it is made, so threads share it freely. */
struct uopd_model {
    uopd_session *session;
    _Atomic unsigned holders; /* whoever made it, and each loop */
    struct batch_file file;   /* with the session's ids in its views and calls */
    struct model_buffer *buffers;
    uint32_t *programs, batch;
    struct uopd_model_info info;
    char warning[320];
};

/* Hears how many bytes of the weights are loaded. */
typedef void model_progress(uint64_t done, uint64_t total);

/* uopd_model_load for a caller that has read the file and opened its weights. It takes
 * over `file`, whose arrays stay where they are until the model is destroyed. */
bool model_load(uopd_session *session, struct batch_file *file, const struct safetensors *weights,
                model_progress *on_progress, uopd_model **model, struct error *error);

/* What a REPLAY or a LOOP says of one run. */
struct model_replay {
    struct wire_replay header;
    int64_t variables[BATCH_FILE_MAX_INTEGERS];
};

/* Checks the inputs, and gathers the integers among them. */
bool model_prepare(const uopd_model *model, const void *const *inputs, struct model_replay *replay,
                   struct error *error);

static inline struct cursor model_replay_body(const struct model_replay *replay) {
    return (struct cursor){(const char *)replay,
                           sizeof replay->header + replay->header.variable_count * sizeof(int64_t)};
}

/* Queues the arrays among the inputs. */
void model_write_inputs(const uopd_model *model, const void *const *inputs,
                        struct exchange *exchange);

/* The checks of uopd_loop_create's options, for a caller that has no model yet. */
bool loop_check(const struct batch_file *file, const struct uopd_loop_options *options,
                struct error *error);

#endif

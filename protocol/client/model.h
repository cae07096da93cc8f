/* A model, as uopd.h hands it out: an instance, and which of its entries to run. */
#ifndef UOPD_MODEL_H
#define UOPD_MODEL_H

#include "protocol/client/instance.h"
#include "protocol/format/fit.h"

/* Nothing but `holders` changes once it is made, so threads share it freely. */
struct uopd_model {
    struct instance *instance;
    _Atomic unsigned holders;           /* whoever made it, and each loop */
    struct fit fit;                     /* with no entry, until one of several is chosen */
    struct uopd_view *inputs, *outputs; /* where the entry's ports lie in the session */
    struct uopd_model_info info;
};

/* Takes over the caller's hold on `instance`, which if it is NULL has just set `error`. Takes over
 * `fit` too; if that is NULL, the model is the whole instance. */
bool model_of(struct instance *instance, struct fit *fit, uopd_model **model, struct error *error);

/* What a REPLAY or a LOOP says of one run. */
struct model_replay {
    struct wire_replay header;
    int64_t variables[BATCH_FILE_MAX_INTEGERS];
};

/* Fails, and lists the entries, if none is chosen. */
static inline bool model_has_entry(const uopd_model *model, struct error *error) {
    const struct file_entry *entry;
    return model->fit.entry || (entry_find(&model->instance->file, NULL, &entry, error), false);
}

/* Checks the inputs, and gathers the integers among them. */
bool model_prepare(const uopd_model *model, const void *const *inputs, struct model_replay *replay,
                   struct error *error);

static inline struct cursor model_replay_body(const struct model_replay *replay) {
    return (struct cursor){(const char *)replay,
                           sizeof replay->header + replay->header.variable_count * sizeof(int64_t)};
}

/* Begins the exchange of a run or a loop, and queues the arrays among the inputs, which have the
 * entry's own shapes. If no one then waits for its end, the second notes that. */
bool model_begin_call(const uopd_model *model, const void *const *inputs, struct exchange *exchange,
                      struct error *error);
void model_end_call(const uopd_model *model, const struct exchange *exchange);

/* Keeps the session, as session_keep does, so that state is read or changed between whole runs. It
 * fails if this thread is in a loop, and would see or change a later round than it has come to. */
enum state_use { STATE_READ, STATE_CHANGE };
bool state_keep(struct instance *instance, enum state_use use, struct error *error);

/* Fails if a run has left the `index`th buffer part of the way. The session is kept. */
bool state_check_whole(struct instance *instance, uint32_t index, struct error *error);

/* Reads all of the `index`th array of `state`, which lies in `view`. */
bool state_read(uopd_session *session, const struct file_ports *state, uint32_t index,
                struct uopd_view view, void *data, struct error *error);

/* Whether uopd_model_save takes this name, from a model that is attached or is not. */
bool model_may_save(bool attached, const char *path, struct error *error);

/* The checks of uopd_loop_create's options, for a caller that has no model yet. */
bool loop_check(const struct fit *fit, const struct uopd_loop_options *options,
                struct error *error);

#endif

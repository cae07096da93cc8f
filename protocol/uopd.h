/* libuopd: the client of the uopd daemon.
 *
 * Requests are pipelined. A call that returns no data returns once its request is sent; if the
 * request later fails, the session's next call that waits for the device returns that error.
 * Requests take effect in the order they were made. Every function is safe to call from several
 * threads, on objects that none of them is destroying. A forked child needs its own session.
 *
 * To run a saved model, see "Models" below. */
#ifndef UOPD_H
#define UOPD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum uopd_status {
    UOPD_OK,
    UOPD_INVALID,      /* a malformed request, program, argument or file */
    UOPD_LIMIT,        /* a stated limit was passed */
    UOPD_NO_MEMORY,    /* host or device memory ran out */
    UOPD_FAULT,        /* an access failed its run-time check */
    UOPD_CANCELLED,    /* the work was cancelled, or ran past its time limit */
    UOPD_DEVICE,       /* the device, its driver or its compiler failed */
    UOPD_DISCONNECTED, /* no daemon could be reached, or it went away */
    UOPD_INTERRUPTED,  /* the interrupt check ended the wait; the session still works */
};

/* The message of this thread's last failure. */
const char *uopd_error(void);

/* Waits carry on through signals. To end one, set a check: the main thread's waits call it after a
 * signal and ten times a second, and return UOPD_INTERRUPTED if it returns other than 0. What was
 * already asked of the daemon still happens. NULL removes the check. */
void uopd_set_interrupt_check(int (*check)(void));

/* ---- Sessions ---- */

typedef struct uopd_session uopd_session;

/* Connects to `socket`. With NULL it takes the first path in $UOPD_SOCKET, else the user's daemon,
 * else the system's, else it starts one that exits when idle. */
enum uopd_status uopd_connect(const char *socket, uopd_session **session);

/* Ends the session, which frees all that it created. */
void uopd_disconnect(uopd_session *session);

/* UOPD_DISCONNECTED if the daemon has gone, or this process is a fork of the one that connected.
 * It does not wait. */
enum uopd_status uopd_check(uopd_session *session);

struct uopd_device {
    char name[64];         /* "NVIDIA H100 80GB HBM3" */
    char driver[16];       /* "hip", "cuda" or "cpu" */
    char architecture[16]; /* "gfx1100", "sm_90", "cpu" */
    uint32_t workgroups;   /* how many run programs side by side */
    uint32_t wave_size;    /* 1 on a CPU, unless it poses as a GPU */
    uint64_t memory;       /* bytes */
};
const struct uopd_device *uopd_device(const uopd_session *session);

/* Waits for all earlier requests. */
enum uopd_status uopd_synchronize(uopd_session *session);

/* Stops the session's running work, which then fails with UOPD_CANCELLED. Requests that are still
 * waiting for room in the daemon, such as writes past its 1 MiB of staging, can hold this up. */
enum uopd_status uopd_cancel(uopd_session *session);

/* The daemon's status as JSON text, which the caller frees with free(). */
enum uopd_status uopd_status_json(uopd_session *session, char **json);

/* Records all sessions' work for a while. The pieces, laid end to end, are trace-event JSON. */
enum uopd_status uopd_trace(uopd_session *session, uint64_t milliseconds,
                            void (*on_text)(void *context, const char *text, size_t size),
                            void *context);

/* ---- Buffers, programs and batches: each is named by a number, never 0, of its session ---- */

/* Some bytes of a buffer. In a stored batch, `buffer` may be 0: the view then starts `offset`
 * bytes into the `input`th view given to uopd_batch_run. */
struct uopd_view {
    uint32_t buffer, input;
    uint64_t offset, size;
};

/* A constant, or with `variable` = n > 0, the nth variable given to uopd_batch_run. */
struct uopd_scalar {
    int64_t value;
    uint64_t variable;
};

/* One run of a program. Program 0 copies its second view to its first. */
struct uopd_call {
    uint32_t program;
    uint32_t view_count, scalar_count; /* how many it takes from the batch's arrays */
    uint32_t block_limit;              /* unless 0, run no more blocks than this (for timing) */
};

/* Calls that act as if run one after another. */
struct uopd_batch {
    const struct uopd_call *calls;
    const struct uopd_view *views;
    const struct uopd_scalar *scalars;
    const void *reserved;
    uint32_t call_count, view_count, scalar_count, reserved_count;
    uint32_t input_count, variable_count;
};

/* A new buffer holds zeros. This waits for the daemon's answer, but not for the device. */
enum uopd_status uopd_buffer_create(uopd_session *session, uint64_t size, uint32_t *buffer);
enum uopd_status uopd_buffer_destroy(uopd_session *session, uint32_t buffer);
/* Makes a buffer read-only for good. Whatever would write to it is refused. */
enum uopd_status uopd_buffer_seal(uopd_session *session, uint32_t buffer);
enum uopd_status uopd_write(uopd_session *session, const struct uopd_view *view, const void *data);
enum uopd_status uopd_read(uopd_session *session, const struct uopd_view *view, void *data);

/* Takes a program in its text form, and waits for the verifier's answer. */
enum uopd_status uopd_program_create(uopd_session *session, const char *text, uint32_t *program);
enum uopd_status uopd_program_destroy(uopd_session *session, uint32_t program);

/* Runs a batch once; it has no inputs or variables. Unless `seconds` is NULL, this waits, and
 * stores the time that the batch took on the device, in compiled code. */
enum uopd_status uopd_run(uopd_session *session, const struct uopd_batch *batch, double *seconds);

/* Stores a batch to be replayed. It keeps the buffers and programs that it names alive. */
enum uopd_status uopd_batch_create(uopd_session *session, const struct uopd_batch *description,
                                   uint32_t *batch);
enum uopd_status uopd_batch_destroy(uopd_session *session, uint32_t batch);

struct uopd_arguments {
    const struct uopd_view *inputs;
    const int64_t *variables;
    uint32_t input_count, variable_count;
};
enum uopd_status uopd_batch_run(uopd_session *session, uint32_t batch,
                                const struct uopd_arguments *arguments, double *seconds);

/* ---- Models: batches with named inputs and outputs, and the weights and state they keep ---- */

typedef struct uopd_model uopd_model;

enum { UOPD_MAX_RANK = 16 };

/* An input or output: an array in row-major order, or an integer, which is passed as an int64_t. */
struct uopd_port {
    const char *name;
    const char *dtype; /* "f32", "i64", "bf16", ... */
    uint64_t size;     /* bytes */
    uint32_t is_integer, rank;
    uint64_t shape[UOPD_MAX_RANK];
    int64_t least, most; /* of an integer */
};

struct uopd_model_info {
    const struct uopd_port *inputs, *outputs; /* none until one of several entries is chosen */
    uint32_t input_count, output_count;
    const char *warning; /* NULL, or a sentence if it was made for another kind of device */
    const char *entry;   /* the one that it runs, or NULL */
    const char *const *entries;
    const struct uopd_port *state; /* its weights, and all else that a save keeps */
    uint32_t entry_count, state_count;
    uint32_t pads;        /* 1 if uopd_model_fit takes inputs that are shorter than an entry's */
    uint32_t keeps_state; /* 1 if a run leaves more than its random stream to later ones */
};

/* Loads a batch file, and its weights onto the device. */
enum uopd_status uopd_model_load(uopd_session *session, const char *path, uopd_model **model);

/* Makes a model from the text of a batch file, and reads no weights. For each entry of "buffers"
 * it borrows a view of the session's memory; for scratch that may be {0}, and each run is then lent
 * some. */
enum uopd_status uopd_model_create(uopd_session *session, const char *json,
                                   const struct uopd_view *buffers, uint32_t buffer_count,
                                   uopd_model **model);

/* A session, its models and their loops may be ended in any order. */
void uopd_model_destroy(uopd_model *model);

const struct uopd_model_info *uopd_model_info(const uopd_model *model);

/* Runs the model once and waits. There is a pointer for each port, in the order of its info. */
enum uopd_status uopd_model_run(uopd_model *model, const void *const *inputs, void *const *outputs);

/* Writes NAME.json, and the weights and present state to NAME.safetensors. Given the second name,
 * it writes that file alone, which is all that an attached model can. */
enum uopd_status uopd_model_save(uopd_model *model, const char *path);

/* Saves as `to` the batch file `json`, with the weights and state that it would have if it lay at
 * `from`. The daemon verifies it first. This is how a model is retargeted. */
enum uopd_status uopd_model_rewrite(uopd_session *session, const char *from, const char *json,
                                    const char *to);

/* ---- Entries: each is a model too, with the weights and state of the one that it came from ----
 */

enum uopd_status uopd_model_entry(uopd_model *model, const char *name, uopd_model **entry);

/* Chooses the entry by the names, ranks and shapes of the inputs; `is_integer` marks one number.
 * If the model pads, the entry takes inputs of just these shapes, and its outputs are cut to match.
 */
enum uopd_status uopd_model_fit(uopd_model *model, const struct uopd_port *inputs,
                                uint32_t input_count, uopd_model **entry);

/* ---- State ----
 *
 * Saving and these calls act between whole runs, whatever other threads do. They fail if this
 * thread is in a loop that the device has run ahead of. After a run that failed part of the way,
 * state cannot be read or saved until it has been reset or written. */

/* `size` must be that of the array called `name`. Both wait. */
enum uopd_status uopd_model_read(uopd_model *model, const char *name, void *data, uint64_t size);
enum uopd_status uopd_model_write(uopd_model *model, const char *name, const void *data,
                                  uint64_t size);

/* Makes the state what it was when the model was loaded or attached. */
enum uopd_status uopd_model_reset(uopd_model *model);

/* Starts the model's random numbers anew, as tinygrad's Tensor.manual_seed would. */
enum uopd_status uopd_model_seed(uopd_model *model, uint32_t seed);

/* ---- Resident models, which stay in the daemon under a name ---- */

/* A name is the user's own. "USER/NAME", with a login name or a number, is that user's. */

enum uopd_share {
    UOPD_SHARE_AS_BEFORE, /* as the model that it replaces; private if there is none */
    UOPD_SHARE_WITH_ALL,
    UOPD_SHARE_WITH_NONE,
};

struct uopd_publish_options {
    uint32_t share;       /* a uopd_share: whether other users may attach */
    uint32_t transient;   /* 1 unloads it once this session has ended and no one is attached */
    const char *together; /* NULL, or the number or name of an axis whose rows are independent, so
                             that calls which wait may be run as one */
};

/* Loads a batch file as `name`, in place of any model of that name. `options` may be NULL. */
enum uopd_status uopd_model_publish(uopd_session *session, const char *name, const char *path,
                                    const struct uopd_publish_options *options);

/* Likewise for a model that has an external buffer, which gets the bytes of the file `external`. */
enum uopd_status uopd_model_publish_external(uopd_session *session, const char *name,
                                             const char *path, const char *external,
                                             const struct uopd_publish_options *options);

/* What this thread's last uopd_model_publish has to tell, in lines: that the model was made for
 * another kind of device, and which clients stay on an old version. It is "" if there is nothing.
 */
const char *uopd_publish_warning(void);

/* Frees the name. Those who are attached keep the model until they leave. */
enum uopd_status uopd_model_unload(uopd_session *session, const char *name);

/* Takes the user's model of that name, or else one that root or the daemon's user has shared. It
 * shares its weights, which are read-only, and has state and a random stream of its own. When the
 * name is loaded again with at least the same entries, it moves on to the new model: at its next
 * run if it has no state, and otherwise at its next reset. */
enum uopd_status uopd_model_attach(uopd_session *session, const char *name, uopd_model **model);

/* Attaches `session` to the same model, with a copy of the state that `model` has now, all its
 * entries, and a random stream of its own. Both sessions must be one user's. They may be the same,
 * but a session makes one call at a time, so only calls of different ones run together. */
enum uopd_status uopd_model_fork(uopd_model *model, uopd_session *session, uopd_model **fork);

/* ---- Loops: many runs of a model, which follow each other without waiting for the client ---- */

/* After each round the output becomes the input. Both are indexes of ports. */
struct uopd_feed {
    uint32_t input, output;
};

/* After each round the integer input grows by `step`. */
struct uopd_advance {
    uint64_t input;
    int64_t step;
};

struct uopd_loop_options {
    uint64_t rounds; /* at most */
    const struct uopd_feed *feeds;
    const struct uopd_advance *advances;
    const int64_t *stops; /* a round is the last if `stop_output`, one integer, is one of these */
    uint32_t feed_count, advance_count, stop_count, stop_output;
};

/* Calls `on_round` with each round's outputs, which last until it returns. If it returns other
 * than 0 the loop ends early. The device runs ahead of the caller, so the model's state is then
 * that at the end of some later round. */
enum uopd_status uopd_model_loop(uopd_model *model, const void *const *inputs,
                                 const struct uopd_loop_options *options,
                                 int (*on_round)(void *context, const void *const *outputs),
                                 void *context);

/* The same as an iterator, for one thread at a time. It copies the inputs and the options. */
typedef struct uopd_loop uopd_loop;
enum uopd_status uopd_loop_create(uopd_model *model, const void *const *inputs,
                                  const struct uopd_loop_options *options, uopd_loop **loop);

/* Stores the next round's outputs, which last until the next call; or NULL after the last round. */
enum uopd_status uopd_loop_next(uopd_loop *loop, const void *const **outputs);
void uopd_loop_destroy(uopd_loop *loop);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

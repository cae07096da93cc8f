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

/* Stops the session's running work, which then fails with UOPD_CANCELLED. */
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
    const struct uopd_view *scratch; /* bytes whose values matter only within one run */
    uint32_t call_count, view_count, scalar_count, scratch_count;
    uint32_t input_count, variable_count;
};

/* A new buffer holds zeros. This waits for the daemon's answer, but not for the device. */
enum uopd_status uopd_buffer_create(uopd_session *session, uint64_t size, uint32_t *buffer);
enum uopd_status uopd_buffer_destroy(uopd_session *session, uint32_t buffer);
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

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

/* The server: one event loop that owns a device and serves every session on a listening socket. */
#ifndef UOPD_SERVER_H
#define UOPD_SERVER_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum tier_policy { TIER_AUTO, TIER_INTERPRET, TIER_COMPILE };

/* What all of one user's sessions may take together. 0 means no limit. */
struct limits {
    uint64_t sessions;
    uint64_t memory;          /* bytes of device memory */
    uint64_t programs;        /* how many exist at once */
    uint64_t host_memory;     /* bytes that the daemon holds for programs and stored batches */
    uint64_t queued;          /* requests on the device at once, for each session */
    uint64_t compile_seconds; /* for one program */
    uint64_t run_seconds;     /* for one batch */
    uint64_t block_seconds;   /* for one block, while other sessions wait */
    uint64_t priority;        /* 1 to 16: the length of a turn on the worker, against others' */
};

struct user_limits {
    uid_t user;
    struct limits limits;
};

struct settings {
    const char *device; /* auto, hip, cuda or cpu, then ":N" for a card; "cpu:gpu" poses as a GPU */
    enum tier_policy tier;
    uint64_t workgroups;   /* use at most this many; 0 for all */
    uint64_t idle_seconds; /* exit after this long with no session; 0 for never */
    struct limits limits;  /* for users not listed */
    const struct user_limits *users;
    size_t user_count;
    const char *without; /* techniques to turn off, for measurement, with commas between */

    /* Called on the loop: once when the device is ready, and then every second. May be NULL. */
    void (*on_ready)(const char *device_name);
    void (*on_alive)(void);
};

enum server_exit {
    SERVER_DONE = 0,     /* it drained after SIGTERM or SIGINT, or was idle */
    SERVER_FAILED = 1,   /* it could not start, and has logged why */
    SERVER_RESTART = 75, /* the device faulted or stalled: only a new process can use it again */
};

/* Serves `listener`, which it neither closes nor unlinks. */
enum server_exit server_run(const struct settings *settings, int listener);

#endif

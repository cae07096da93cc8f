/* How a server is to run. All zeros but for `device` is a server with no limits. */
#ifndef UOPD_SETTINGS_H
#define UOPD_SETTINGS_H

#include <sys/types.h>

#include "daemon/base/policy.h"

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

    /* 0, or a pipe that is closed at its other end once the models of the start are loaded. */
    int loading;

    /* Called on the loop: once when the device is ready, and then every second. May be NULL. */
    void (*on_ready)(const char *device_name);
    void (*on_alive)(void);
};

#endif

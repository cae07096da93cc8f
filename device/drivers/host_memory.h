/* How much of the host's memory this process may have. Linux grants more than there is, and kills
 * a process that then uses it.
 *
 * `root` is the folder that holds proc and sys: "" for the real ones. */
#ifndef UOPD_HOST_MEMORY_H
#define UOPD_HOST_MEMORY_H

#include <stdint.h>

/* Bytes. What cannot be read sets no bound, and UINT64_MAX stands for none at all. */
struct host_memory {
    uint64_t total;     /* the machine's, or the least limit of the process's control groups */
    uint64_t available; /* of that, what is free or is only cache */
    uint64_t resident;  /* what the process has now, but for files */
};

struct host_memory host_memory_measure(const char *root);

#endif

/* A stand-in for libamdhip64, for tests alone. It has two cards, and ends the
 * process with a line that starts "stand-in:" where the real runtime would block behind a kernel,
 * or where a documented rule is broken.
 *
 * $STAND_IN_TARGET     the cards' architecture, or each one's with commas between; "" for no card
 * $STAND_IN_COUNTER    the real-time counter's rate in kHz, if it is not the family's usual one
 * $STAND_IN_EMULATOR   the socket of emulator.py, which then executes the code objects
 * $STAND_IN_FOLDER     where it leaves `calls`, a line for each, and every code object loaded.
 *                      A file `fail` there, "CALL N CODE", makes the Nth such call from then on
 *                      return CODE, or abort if that is -1; and is then removed. */
#ifndef UOPD_STAND_IN_H
#define UOPD_STAND_IN_H

#include <stdbool.h>

#include "device/kernel/abi.h"

/* All memory lies in one file, which the emulator maps at the same address. */
#define ARENA_ADDRESS 0x200000000000UL
#define ARENA_BYTES (16UL << 30)

struct job {
    const char *image, *function; /* the code object's path, and its kernel */
    unsigned workgroups, threads, local_bytes;
    int arena, counter_kilohertz;
    union {
        struct launch worker;
        struct native_launch native;
    } argument;
    bool is_worker;
};

/* Each runs a kernel to its end, and returns false if it faulted. */
bool run_in_emulator(const struct job *job, const char *socket_path);
bool run_on_host(const struct job *job);

#endif

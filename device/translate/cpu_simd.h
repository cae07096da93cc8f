/* Writes source that runs a small block as SIMD code on a CPU, with a thread in each element.
 *
 * The threads that fit in one vector are a SIMD group. They take each uop together, as a wave's do,
 * so a program that has no race between its threads gives what it gives one thread at a time.
 *
 * This is for blocks of 8 or 16 threads along one axis, whose loops and private indices are the
 * same for every thread. A block of 16 threads that meet, as at a barrier, needs AVX-512.
 * kernel/target_cpu.h has the macros that the source uses. */
#ifndef UOPD_CPU_SIMD_H
#define UOPD_CPU_SIMD_H

#include "device/translate/writer.h"

/* Writes the statements of a block. Returns false, having written nothing, if the block cannot run
 * as SIMD groups. */
bool write_simd(const struct writer *writer);

#endif

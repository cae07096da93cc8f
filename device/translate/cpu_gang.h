/* Source that runs a small block on a CPU's vector unit, with a thread in each element.
 *
 * The threads that fit in one vector are a gang. It takes each uop together, as a wave does, so a
 * program that has no race between its threads gives what it gives one thread at a time. This is
 * for blocks of 8 or 16 threads along one axis (16 that meet need AVX-512), whose loops and private
 * indices are the same for every thread. kernel/target_cpu.h has the macros that the source uses.
 */
#ifndef UOPD_CPU_GANG_H
#define UOPD_CPU_GANG_H

#include "device/translate/writer.h"

/* Writes the statements of a block; or returns false, having written nothing, if it is no gang. */
bool write_gang(const struct writer *writer);

#endif

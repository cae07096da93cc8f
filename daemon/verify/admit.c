/* An emulated program is verified again, so that nothing rests on the rewrite being right. */
#include <stdlib.h>

#include "daemon/verify/verify.h"
#include "device/translate/emulate.h"

bool admit(const struct target *target, struct program *program, struct verified *verified,
           struct error *error) {
    if (!verify(program, PROGRAM_MAX_LOCAL_BYTES, verified, error)) return false;
    if (!needs_emulation(target, verified)) return true;
    uint32_t count = verified->program.count, *moved = calloc(count, sizeof *moved);
    struct program emulated;
    bool ok = moved ? emulate(target, verified, &emulated, moved, error) : fail_memory(error);
    verified_free(verified);
    ok = ok && verify(&emulated, target->local_bytes, verified, error);
    for (uint32_t i = 0; ok && i < count; i++) verified->facts[moved[i]].origin = i;
    free(moved);
    return ok || fail_at(error, "with its shuffles and wmmas emulated for this device");
}

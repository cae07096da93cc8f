#include "daemon/store/stored_program.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/verify/arguments.h"
#include "daemon/verify/verify.h"
#include "device/translate/bytecode.h"
#include "device/translate/source.h"
#include "device/translate/values.h"

enum { NATIVE_THREADS = 128 };
enum { MAX_KEPT_WORDS = 1 << 23 }; /* a CPU holds them on its stack */
enum { BYTES_PER_UOP = 512 };      /* about what its facts, bytecode, source and object take */

static void destroy(struct object *object) {
    struct stored_program *program = (struct stored_program *)object;
    for (unsigned i = 0; i < COUNT_OF(program->kernels); i++)
        if (program->kernels[i]) kernel_release(program->kernels[i]);
    pool_give(object->owner->store->pool, &program->code);
    bytes_free(&program->bytecode);
    verified_free(&program->verified);
    free(program->grid_uops);
    free(program->values);
}

static bool find_grid_uops(struct stored_program *program, struct error *error) {
    const struct verified *verified = &program->verified;
    uint32_t end = 0;
    for (unsigned axis = 0; axis < 3; axis++)
        if (verified->grid[axis] != NO_UOP) end = MAX(end, verified->grid[axis] + 1);
    uint64_t *needed = program->values = calloc(end + 1, sizeof *program->values);
    program->grid_uops = calloc(end + 1, sizeof *program->grid_uops);
    if (!needed || !program->grid_uops) return fail_memory(error);
    for (unsigned axis = 0; axis < 3; axis++)
        if (verified->grid[axis] != NO_UOP) needed[verified->grid[axis]] = true;
    for (uint32_t i = end; i-- > 0;) {
        const struct uop *uop = &verified->program.uops[i];
        for (unsigned j = 0; needed[i] && j < uop->source_count; j++)
            needed[uop_sources(&verified->program, uop)[j]] = true;
    }
    for (uint32_t i = 0; i < end; i++)
        if (needed[i]) program->grid_uops[program->grid_uop_count++] = i;
    return true;
}

/* A buffer can be prefetched if it is large, and no index into it depends on loaded data. */
static bool find_prefetchable(struct stored_program *program, struct error *error) {
    const struct verified *verified = &program->verified;
    bool *loaded = calloc(verified->program.count + 1, sizeof *loaded); /* depends on a load */
    if (!loaded) return fail_memory(error);
    for (uint32_t i = 0; i < MIN(verified->buffer_count, 64); i++) {
        struct span reads = verified->buffers[i].reads;
        program->prefetchable |= (uint64_t)(reads.end - reads.start >= SMALLEST_PREFETCH) << i;
    }
    for (uint32_t i = 0; i < verified->program.count; i++) {
        const struct uop *uop = &verified->program.uops[i];
        const uint32_t *sources = uop_sources(&verified->program, uop);
        for (unsigned j = 0; j < uop->source_count; j++) loaded[i] |= loaded[sources[j]];
        if (uop->op != OP_LOAD) continue;
        uint32_t slot = verified->facts[sources[0]].slot;
        if (loaded[i] && verified->program.uops[sources[0]].op == OP_BUFFER && slot < 64)
            program->prefetchable &= ~(1UL << slot);
        loaded[i] = true;
    }
    free(loaded);
    return true;
}

static bool size_pauses(struct stored_program *program, struct error *error) {
    const struct target *target = &program->object.owner->store->device->target;
    const struct verified *verified = &program->verified;
    uint64_t rows, threads = MAX(target->threads, verified->threads);
    if (!verified->pauses) return true;
    if (!source_kept_rows(verified, &rows, error)) return false;
    if (stored_program_translate(program))
        rows = MAX(rows, ((const struct bytecode *)program->bytecode.data)->registers);
    else if (!program->translated)
        return fail_memory(error);
    if (rows * threads > MAX_KEPT_WORDS)
        return fail(error, UOPD_LIMIT, "a block holds more than %d values across its long loops",
                    MAX_KEPT_WORDS);
    uint64_t bytes =
        target_local_bytes(target, verified, target->threads) + rows * threads * sizeof(uint64_t);
    program->pause_bytes = ROUND_UP(bytes, 256UL);
    return true;
}

/* Only older models have the op, and one warning is enough. */
static void note_products(const struct program *program) {
    static bool has_warned;
    for (uint32_t i = 0; !has_warned && i < program->count; i++)
        if ((has_warned = program->uops[i].op == OP_PRODUCT))
            log_warning("program %s has a `product` op, which runs as plain loops; "
                        "freeze its model again to use the matrix units",
                        program->name);
}

struct stored_program *stored_program_create(struct owner *owner, struct cursor wire,
                                             struct error *error) {
    struct program decoded;
    struct verified verified;
    if (!program_decode(wire, &decoded, error)) return NULL;
    struct program named = decoded; /* for its name alone */
    note_products(&decoded);
    if (!admit(&owner->store->device->target, &decoded, &verified, error))
        return error_locate(error, "program %s", named.name), NULL;
    struct usage usage = {.programs = 1,
                          .host_memory = (verified.program.count + 1UL) * BYTES_PER_UOP};
    struct stored_program *program = object_create(owner, sizeof *program, usage, destroy, error);
    if (!program) return verified_free(&verified), NULL;
    program->verified = verified;
    if (find_grid_uops(program, error) && find_prefetchable(program, error) &&
        size_pauses(program, error))
        return program;
    object_release(program);
    return NULL;
}

static void add_pins(struct stored_program *program, unsigned change) {
    program->pins += change;
    for (unsigned i = 0; i < COUNT_OF(program->kernels); i++)
        if (program->kernels[i]) program->kernels[i]->pins += change;
}

struct stored_program *stored_program_pin(struct stored_program *program) {
    add_pins(program, 1);
    return object_hold(program);
}

void stored_program_unpin(struct stored_program *program) {
    add_pins(program, -1U);
    object_release(program);
}

bool stored_program_grid(struct stored_program *program, const int64_t *scalars, struct grid *grid,
                         struct error *error) {
    const struct verified *verified = &program->verified;
    if (!verify_scalars(verified, scalars, error)) return false;
    for (uint32_t i = 0; i < program->grid_uop_count; i++) {
        uint32_t index = program->grid_uops[i];
        const struct uop *uop = &verified->program.uops[index];
        uint64_t *value = &program->values[index];
        if (uop->op == OP_CONST)
            *value = value_of_const(uop);
        else if (uop->op == OP_SCALAR)
            *value = (uint64_t)scalars[verified->facts[index].slot - verified->buffer_count];
        else if (uop->op == OP_LANE)
            *value = program->values[uop_sources(&verified->program, uop)[0]];
        else
            *value = value_of_arithmetic(&verified->program, uop, program->values);
    }
    wide extents[3] = {1, 1, 1};
    for (unsigned axis = 0; axis < 3; axis++) {
        uint32_t index = verified->grid[axis];
        if (index == NO_UOP) continue;
        wide extent = value_as_number(verified->program.uops[index].dtype, program->values[index]);
        extents[axis] = MIN(MAX(extent, 0), MAX_GRID_BLOCKS + 1L);
    }
    wide blocks = extents[0] * extents[1] * extents[2];
    *grid = (struct grid){(uint32_t)extents[0], (uint32_t)extents[1], (uint32_t)blocks};
    return blocks <= MAX_GRID_BLOCKS ||
           fail(error, UOPD_LIMIT, "more than %d blocks", MAX_GRID_BLOCKS);
}

bool stored_program_translate(struct stored_program *program) {
    if (!program->translated) {
        struct error error = {0};
        program->interpretable = bytecode_translate(&program->object.owner->store->device->target,
                                                    &program->verified, &program->bytecode, &error);
        program->translated = error.status != UOPD_NO_MEMORY;
        if (!program->interpretable) bytes_free(&program->bytecode);
    }
    return program->interpretable;
}

static struct kernel *make_kernel(const struct stored_program *program, bool misaligned,
                                  uint32_t native_threads) {
    const struct owner *owner = program->object.owner;
    const struct target *target = &owner->store->device->target;
    struct source_options options = {native_threads ? native_threads : target->threads, misaligned,
                                     owner->store->without.checks};
    struct bytes body = {0};
    if (!source_translate(target, &program->verified, &options, &body, &(struct error){0})) {
        bytes_free(&body);
        return NULL;
    }
    struct kernel *kernel = kernel_get(owner->store->library, &body, native_threads);
    if (kernel)
        kernel->local_bytes = target_local_bytes(target, &program->verified, options.threads);
    return kernel;
}

struct kernel *stored_program_kernel(struct stored_program *program, bool misaligned) {
    struct kernel **kernel = &program->kernels[misaligned];
    if (!*kernel && (*kernel = make_kernel(program, misaligned, 0)))
        (*kernel)->pins += program->pins;
    return *kernel;
}

uint32_t stored_program_native_groups(const struct stored_program *program) {
    return target_groups(&program->object.owner->store->device->target, &program->verified,
                         NATIVE_THREADS);
}

struct kernel *stored_program_native(struct stored_program *program, bool misaligned) {
    struct kernel *kernel = stored_program_kernel(program, misaligned);
    if (kernel && !kernel->native)
        kernel->native = make_kernel(
            program, misaligned, stored_program_native_groups(program) * program->verified.threads);
    return kernel ? kernel->native : NULL;
}

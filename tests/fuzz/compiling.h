/* Compiles a verified program in this process, for the CPU or for a Hopper that need not be here.
 * With FUZZ_PRINT set, it prints the source. */
#ifndef UOPD_TESTS_COMPILING_H
#define UOPD_TESTS_COMPILING_H

#include "device/compile/toolchain.h"
#include "device/kernel/abi.h"
#include "device/kernel/matrix_forms.h"
#include "device/translate/source.h"
#include "tests/fuzz/choices.h"

static const struct matrix_form hopper_forms[] = {FORMS_SM89(MATRIX_FORM_ROW){0}};
static const struct target hopper = {.threads = GPU_THREADS,
                                     .local_bytes = GPU_LOCAL_BYTES,
                                     .registers = GPU_REGISTERS,
                                     .forms = hopper_forms,
                                     .staging_bytes = HOPPER_STAGING_BYTES};

static inline void compile(const struct target *target, const struct verified *verified,
                           const struct toolchain *toolchain, bool misaligned,
                           struct bytes *object) {
    struct source_options options = {.threads = target->threads, .misaligned = misaligned};
    struct bytes source = {0};
    struct error error;
    bytes_print(&source, "%s%s%s", embedded_base, toolchain->target_header, embedded_block);
    REQUIRE(source_translate(target, verified, &options, &source, &error), "%s", error.text);
    bytes_print(&source, "RESIDENT_ENTRY(entry)\n");
    if (getenv("FUZZ_PRINT")) fputs(source.data, stderr);
    REQUIRE(toolchain->compile(target_is_cpu(target) ? "cpu" : "sm_90", UNIT_PROGRAM, &source,
                               object, &error),
            "%s", error.text);
    bytes_free(&source);
}

#endif

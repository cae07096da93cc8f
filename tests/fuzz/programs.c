/* A libFuzzer target for the verifier, the emulation, the translators and the interpreter.
 * With FUZZ_PRINT set, it prints each program that is accepted. */
#include "device/translate/source.h"
#include "tests/fuzz/trial.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void translate_to_source(const struct trial *trial) {
    struct bytes source = {0};
    struct error error;
    REQUIRE(source_translate(&trial_cpu, trial->verified, &(struct source_options){.threads = 1},
                             &source, &error),
            "%s", error.text);
    bytes_free(&source);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct trial trial;
    if (trial_open(&trial, &trial_cpu, (struct cursor){(const char *)data, size}, false)) {
        if (trial_run_reference(&trial)) trial_interpret(&trial);
        if (trial.seed % 16 == 0) translate_to_source(&trial); /* which is slow */
    }
    trial_close(&trial);
    return 0;
}

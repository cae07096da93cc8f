/* random-compiled cpu|cuda compile FIRST_SEED COUNT
 *
 * Compiles that many generated programs with the daemon's own toolchain. On the CPU it runs them
 * between guard pages, and they must agree with the reference and the interpreter bit for bit. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/verify/verify.h"
#include "device/kernel/matrix_forms.h"
#include "device/translate/source.h"
#include "tests/fuzz/campaign.h"
#include "tests/fuzz/trial.h"

enum { GUARD_BYTES = 1 << 20 };

static const struct matrix_form hopper_forms[] = {FORMS_SM89(MATRIX_FORM_ROW){0}};
static const struct target hopper = {.threads = GPU_THREADS,
                                     .local_bytes = GPU_LOCAL_BYTES,
                                     .registers = GPU_REGISTERS,
                                     .forms = hopper_forms,
                                     .staging_bytes = HOPPER_STAGING_BYTES};

struct guarded {
    uint8_t *region;
    size_t size;
};

/* Memory that touches the guard before it, or as nearly as `alignment` allows the one after. */
static uint8_t *guard(struct guarded *guarded, size_t size, size_t alignment, bool at_end) {
    size_t room = ROUND_UP(size, (size_t)getpagesize());
    guarded->size = room + 2 * GUARD_BYTES;
    guarded->region = mmap(NULL, guarded->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *start = guarded->region + GUARD_BYTES;
    REQUIRE(mprotect(start, room, PROT_READ | PROT_WRITE) == 0, "cannot map %zu bytes", room);
    return at_end ? start + room - ROUND_UP(size, alignment) : start;
}

static void run_guarded(const struct trial *trial, trial_entry *entry, bool misaligned,
                        bool at_end) {
    const struct verified *verified = trial->verified;
    struct guarded regions[TRIAL_ARGUMENTS + 1];
    uint8_t *buffers[TRIAL_ARGUMENTS];
    for (uint32_t i = 0; i < verified->buffer_count; i++) {
        const struct parameter *buffer = &verified->buffers[i];
        buffers[i] = guard(&regions[i], buffer->size,
                           misaligned ? buffer->alignment : buffer->vector_alignment, at_end);
    }
    trial_run(trial, entry, NULL, buffers,
              guard(&regions[verified->buffer_count], verified->local_bytes, 16, at_end));
    for (uint32_t i = 0; i <= verified->buffer_count; i++)
        munmap(regions[i].region, regions[i].size);
}

static void compile(const struct target *target, const struct verified *verified,
                    const struct toolchain *toolchain, bool misaligned, struct bytes *object) {
    struct source_options options = {.threads = target->threads, .misaligned = misaligned};
    struct bytes source = {0};
    struct error error;
    bytes_print(&source, "%s%s%s", embedded_base, toolchain->target_header, embedded_block);
    REQUIRE(source_translate(target, verified, &options, &source, &error), "%s", error.text);
    bytes_print(&source, "RESIDENT_ENTRY(entry)\n");
    if (getenv("FUZZ_PRINT")) fputs(source.data, stdout), fflush(stdout);
    REQUIRE(toolchain->compile(target_is_cpu(target) ? "cpu" : "sm_90", UNIT_PROGRAM, &source,
                               object, &error),
            "%s", error.text);
    bytes_free(&source);
}

static void run_compiled(const struct trial *trial, const struct bytes *object, bool misaligned) {
    struct module module = {0};
    struct error error;
    REQUIRE(cpu_driver.load(NULL, object, "entry", &module, &error), "%s", error.text);
    for (unsigned at_end = 0; at_end < 2; at_end++)
        run_guarded(trial, (trial_entry *)module.function, misaligned, at_end);
    cpu_driver.unload(NULL, &module);
}

/* Returns whether the seed gave a program worth trying. */
static bool try_seed(uint64_t seed, const struct driver *driver, unsigned *compared) {
    char choices[TRIAL_CHOICES];
    struct trial trial;
    bool runs = driver == &cpu_driver, misaligned = seed % 4 == 0;
    bool tried = trial_open(&trial, runs ? &trial_cpu : &hopper,
                            fill_random(choices, sizeof choices, seed), false) &&
                 trial.grid.blocks && (!runs || trial_run_reference(&trial));
    if (tried) {
        struct bytes object = {0};
        compile(&trial.device.target, trial.verified, driver->toolchain, misaligned, &object);
        if (runs) trial_interpret(&trial), run_compiled(&trial, &object, misaligned);
        *compared += runs && !trial.unspecified;
        bytes_free(&object);
    }
    trial_close(&trial);
    return tried;
}

/* Generated programs have no product, so Hopper's schedule gets one of its own. */
static void compile_product(const struct toolchain *toolchain) {
    static const char text[] = "%0 = buffer bf16 65536\n%1 = private f32 64\n%2 = const i32 0\n"
                               "%3 = scalar i32 0 256\n%4 = matrix %0 %2 %3 %3 256 1\n"
                               "%5 = matrix %0 %2 %3 %3 1 256\n%6 = thread i32 0 512\n"
                               "product %1 %4 %5 %2 %2 128 256\n";
    struct program program;
    struct verified verified;
    struct error error;
    REQUIRE(program_parse(text, strlen(text), &program, &error) &&
                admit(&hopper, &program, &verified, &error),
            "%s", error.text);
    REQUIRE(verified.products == 1, "it was emulated");
    for (unsigned misaligned = 0; misaligned < 2; misaligned++) {
        struct bytes object = {0};
        compile(&hopper, &verified, toolchain, misaligned, &object);
        bytes_free(&object);
    }
    verified_free(&verified);
}

int main(int argc, char **argv) {
    struct campaign asked = parse_arguments(argc, argv);
    const struct driver *driver = driver_named(argv[1], strlen(argv[1]));
    REQUIRE(driver == &cpu_driver || driver == &cuda_driver, "the device must be cpu or cuda");
    struct bytes identity = {0};
    struct error error;
    bool found = driver->toolchain->open(&identity, &error);
    bytes_free(&identity);
    if (!found) return printf("%s: skipped: %s\n", argv[1], error.text), driver == &cpu_driver;

    if (driver == &cuda_driver) compile_product(driver->toolchain);

    uint64_t seed = asked.first_seed;
    unsigned compared = 0;
    name_seed_on_crash(&seed);
    for (uint64_t tried = 0; tried < asked.count; seed++)
        tried += try_seed(seed, driver, &compared);
    printf("%s: %lu programs compiled, and %u of them compared\n", argv[1], asked.count, compared);
    return 0;
}

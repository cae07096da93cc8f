/* random-compiled cpu|cuda compile FIRST_SEED COUNT
 *
 * Compiles that many generated programs with the daemon's own toolchain. On the CPU it runs them
 * between guard pages, and they must agree with the reference and the interpreter bit for bit.
 * For CUDA every other one has tile ops, which there have source of their own. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/verify/verify.h"
#include "tests/fuzz/campaign.h"
#include "tests/fuzz/compiling.h"
#include "tests/fuzz/trial.h"

enum { GUARD_BYTES = 1 << 20 };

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

static void run_compiled(const struct trial *trial, const struct bytes *object, bool misaligned) {
    struct module module = {0};
    struct error error;
    REQUIRE(cpu_driver.load(NULL, object, "entry", &module, &error), "%s", error.text);
    for (unsigned at_end = 0; at_end < 2; at_end++)
        run_guarded(trial, (trial_entry *)module.function, misaligned, at_end);
    cpu_driver.unload(NULL, &module);
}

/* Returns whether the seed gave a program worth trying. */
static bool try_seed(uint64_t seed, const struct driver *driver, bool tiled, unsigned *compared) {
    char choices[TRIAL_CHOICES];
    struct trial trial;
    bool runs = driver == &cpu_driver, misaligned = seed % 4 == 0;
    bool tried = trial_open(&trial, runs ? &trial_cpu : &hopper,
                            fill_random(choices, sizeof choices, seed), false) &&
                 trial.grid.blocks &&
                 (runs ? trial_run_reference(&trial) : (trial.verified->stages != 0) == tiled);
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

int main(int argc, char **argv) {
    struct campaign asked = parse_arguments(argc, argv);
    const struct driver *driver = driver_named(argv[1], strlen(argv[1]));
    REQUIRE(driver == &cpu_driver || driver == &cuda_driver, "the device must be cpu or cuda");
    struct bytes identity = {0};
    struct error error;
    bool found = driver->toolchain->open(&identity, &error);
    bytes_free(&identity);
    if (!found) return printf("%s: skipped: %s\n", argv[1], error.text), driver == &cpu_driver;

    uint64_t seed = asked.first_seed;
    unsigned compared = 0;
    name_seed_on_crash(&seed);
    for (uint64_t tried = 0; tried < asked.count; seed++)
        tried += try_seed(seed, driver, tried % 2, &compared);
    printf("%s: %lu programs compiled, and %u of them compared\n", argv[1], asked.count, compared);
    return 0;
}

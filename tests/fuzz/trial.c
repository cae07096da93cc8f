#include "tests/fuzz/trial.h"

#include <string.h>

#include "daemon/verify/verify.h"
#include "device/kernel/target_cpu.h"
#include "device/translate/bytecode.h"

static u64 *registers_in_use;

DEVICE u64 *register_file(void) {
    return registers_in_use;
}

#include "device/kernel/interpreter.h"

enum { STEPS = 64, MAX_BLOCKS = 64, MAX_BUFFER_BYTES = 1 << 20, RUBBISH = 0xa5 };

static const struct matrix_form no_forms[1];
const struct target trial_cpu = {
    .threads = 1, .local_bytes = CPU_LOCAL_BYTES, .registers = CPU_REGISTERS, .forms = no_forms};

/* The ends of a scalar's range are where a wrong interval shows. */
static void choose_scalars(struct trial *trial) {
    uint64_t state = trial->seed;
    for (uint32_t i = 0; i < trial->verified->scalar_count; i++) {
        const struct fact *fact = &trial->verified->facts[trial->verified->scalars[i]];
        wide between = fact->least + next_random(&state) % (fact->most - fact->least + 1);
        wide candidates[] = {fact->least, fact->most, between};
        trial->scalars[i] = (int64_t)candidates[next_random(&state) % COUNT_OF(candidates)];
    }
}

bool trial_open(struct trial *trial, const struct target *target, struct cursor choices,
                bool portable) {
    static const struct limits none;
    *trial = (struct trial){.device.target = *target, .seed = choose(&choices, 1 << 16)};
    trial->store.device = &trial->device;
    trial->owner = (struct owner){.store = &trial->store, .limits = &none};
    struct error error;
    generate_program(&choices, STEPS, portable, &trial->wire);
    trial->program = stored_program_create(
        &trial->owner, (struct cursor){trial->wire.data, trial->wire.size}, &error);
    if (!trial->program) return false;

    const struct verified *verified = trial->verified = &trial->program->verified;
    struct program sent;
    REQUIRE(program_decode((struct cursor){trial->wire.data, trial->wire.size}, &sent, &error) &&
                verify(&sent, PROGRAM_MAX_LOCAL_BYTES, &trial->sent, &error),
            "%s", error.text);
    if (getenv("FUZZ_PRINT")) print_program(stderr, &trial->sent.program);
    if (verified->buffer_count + verified->scalar_count > TRIAL_ARGUMENTS) return false;
    for (uint32_t i = 0; i < verified->buffer_count; i++)
        if (verified->buffers[i].size > MAX_BUFFER_BYTES) return false;
    choose_scalars(trial);
    return stored_program_grid(trial->program, trial->scalars, &trial->grid, &error) &&
           trial->grid.blocks <= MAX_BLOCKS;
}

void trial_close(struct trial *trial) {
    for (unsigned i = 0; i < TRIAL_ARGUMENTS; i++) free(trial->expected[i]);
    bytes_free(&trial->wire);
    verified_free(&trial->sent);
    object_release((struct object *)trial->program);
}

/* Half of the seeds give small numbers, which make indices that are in bounds. Matrices always get
 * whole numbers, whose products sum exactly on any device. */
void trial_fill(const struct trial *trial, uint32_t buffer, uint8_t *bytes) {
    const struct parameter *parameter = &trial->verified->buffers[buffer];
    unsigned dtype = trial->verified->program.uops[parameter->uop].dtype,
             size = dtype_info[dtype].size;
    bool whole = has_tile_ops(&trial->sent) && (dtype == DTYPE_F16 || dtype == DTYPE_BF16);
    uint64_t state = trial->seed << 8 | buffer;
    for (uint64_t i = 0; i < parameter->size; i += size) {
        uint64_t bits = next_random(&state) >> (trial->seed % 2 ? 60 : 0);
        if (whole) bits = convert(dtype, DTYPE_U8, bits % 16);
        memcpy(bytes + i, &bits, size);
    }
}

static u32 run_in_slices(const struct trial *trial, trial_entry *entry, const struct item *item,
                         uint8_t *local) {
    static const u64 attention = 1;
    void *memory = malloc(trial->program->pause_bytes);
    struct pause pause = {(uintptr_t)memory, (uintptr_t)&attention, 1, trial->seed % 3 * 100, 0, 1};
    u32 fault = 0;
    for (; pause.paused; pause.resumes = 1) {
        u32 first = pause.paused - 1;
        pause.paused = 0;
        memset(local, RUBBISH, trial->verified->local_bytes);
        u32 found = entry(item, local, first, item->blocks, &pause);
        fault = found ? found : fault;
    }
    free(memory);
    return fault;
}

void trial_run(const struct trial *trial, trial_entry *entry, const void *bytecode,
               uint8_t *const *buffers, uint8_t *local) {
    const struct verified *verified = trial->verified;
    struct {
        struct item item;
        u64 arguments[TRIAL_ARGUMENTS];
    } call = {.item = {.flags = verified->pauses ? ITEM_PAUSES : 0,
                       .blocks = trial->grid.blocks,
                       .grid_x = trial->grid.x,
                       .grid_y = trial->grid.y,
                       .code = (uintptr_t)bytecode}};
    for (uint32_t i = 0; i < verified->buffer_count; i++) {
        trial_fill(trial, i, buffers[i]);
        call.arguments[i] = (uintptr_t)buffers[i] + (bytecode ? 0 : verified->buffers[i].bias);
    }
    memcpy(call.arguments + verified->buffer_count, trial->scalars,
           verified->scalar_count * sizeof *trial->scalars);
    u32 fault = trial->grid.blocks ? run_in_slices(trial, entry, &call.item, local) : 0;

    REQUIRE(!fault || verified->facts[fault - 1].checked, "uop %u was proved, but failed its check",
            fault - 1);
    if (trial->unspecified) return;
    REQUIRE((fault != 0) == trial->faults, "it reports fault %u, unlike the reference", fault);
    for (uint32_t i = 0; i < verified->buffer_count; i++)
        REQUIRE(memcmp(buffers[i], trial->expected[i], verified->buffers[i].size) == 0,
                "buffer %u differs from the reference's", i);
}

void trial_interpret(const struct trial *trial) {
    const struct verified *verified = trial->verified;
    struct bytes bytecode = {0};
    struct error error;
    if (!bytecode_translate(&trial_cpu, verified, &bytecode, &error)) {
        REQUIRE(error.status == UOPD_LIMIT, "%s", error.text);
        return;
    }
    struct bytecode *code = memcpy(malloc(bytecode.size), bytecode.data, bytecode.size);
    size_t file_size = sizeof(u64) * code->registers * (verified->meets ? verified->threads : 1);
    registers_in_use = memset(malloc(file_size), RUBBISH, file_size);
    uint8_t *buffers[TRIAL_ARGUMENTS], *local = malloc(verified->local_bytes);
    for (uint32_t i = 0; i < verified->buffer_count; i++)
        buffers[i] = malloc(verified->buffers[i].size);
    trial_run(trial, interpret, code, buffers, local);
    for (uint32_t i = 0; i < verified->buffer_count; i++) free(buffers[i]);
    free(local);
    free(registers_in_use);
    free(code);
    bytes_free(&bytecode);
}

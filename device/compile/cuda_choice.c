#include "device/compile/cuda_choice.h"

#include <stdlib.h>
#include <string.h>

#include "device/compile/cuda_copies.h"

/* The first with NVRTC's -minimal, and with nvJitLink's calls under their plain names. */
enum { OLDEST_VERSION = 12040, OLDEST_CARD_OF_CUDA_13 = 75 };
/* The first that can write a tensor map, as HAS_MAPS in kernel/hopper.h has it. */
enum { OLDEST_WITH_TMA = 12050, HOPPER = 90 };

#define MAJOR(version) ((version) / 1000)
#define VERSION(version) MAJOR(version), (version) % 1000 / 10 /* for "%d.%d" */
#define refuse(copy, ...) error_set(&(copy)->refusal, UOPD_DEVICE, __VA_ARGS__)

/* What a compiler must fit: the driver's version, and the card as 90 for sm_90, or 0 for any. */
struct need {
    int driver, card;
};

static bool is_usable(const struct cuda_copy *copy, enum cuda_library library) {
    return copy->library == library && copy->refusal.status == UOPD_OK;
}

static bool knows_card(const struct cuda_copy *nvrtc, int card) {
    for (size_t i = 0; i < MAX_CUDA_CARDS; i++)
        if (nvrtc->cards[i] == card) return true;
    return !card;
}

/* The nearest in version of those that can link what `nvrtc` makes. */
static struct cuda_copy *linker_for(struct cuda_copies *copies, const struct cuda_copy *nvrtc) {
    struct cuda_copy *best = NULL;
    for (struct cuda_copy *copy = copies->each; copy < copies->each + copies->count; copy++)
        if (is_usable(copy, CUDA_LINKER) && MAJOR(copy->version) == MAJOR(nvrtc->version) &&
            copy->version >= nvrtc->version && (!best || copy->version < best->version))
            best = copy;
    return best;
}

static void judge(struct cuda_copies *copies, struct cuda_copy *copy, struct need need) {
    if (copy->refusal.status != UOPD_OK) return;
    if (copy->version < OLDEST_VERSION)
        refuse(copy, "uopd needs CUDA %d.%d or later", VERSION(OLDEST_VERSION));
    else if (MAJOR(copy->version) > MAJOR(need.driver))
        refuse(copy, "the driver runs only CUDA %d and earlier", MAJOR(need.driver));
    else if (copy->library == CUDA_NVRTC && !knows_card(copy, need.card))
        refuse(copy, "it does not compile for sm_%d", need.card);
    else if (copy->library == CUDA_NVRTC && !linker_for(copies, copy))
        refuse(copy, "there is no nvJitLink of %d.%d or a later %d.x to link its code",
               VERSION(copy->version), MAJOR(copy->version));
}

static bool lacks_tma(const struct cuda_copy *nvrtc, struct need need) {
    return need.card == HOPPER && nvrtc->version < OLDEST_WITH_TMA;
}

/* Why `one` is to be used rather than `other`, or NULL. Code from a later minor version does run
 * on a driver, but NVIDIA promises that only of a limited set of features. */
static const char *advantage(const struct cuda_copy *one, const struct cuda_copy *other,
                             struct need need) {
    if (one->named != other->named) return one->named ? "CUDA_PATH names another" : NULL;
    if (lacks_tma(one, need) != lacks_tma(other, need))
        return lacks_tma(other, need) ? "its code cannot use Hopper's TMA" : NULL;
    if (other->version > need.driver)
        return one->version < other->version ? "it is newer than the driver" : NULL;
    return one->version > other->version && one->version <= need.driver ? "a newer one fits" : NULL;
}

static struct cuda_copy *best_nvrtc(struct cuda_copies *copies, struct need need) {
    struct cuda_copy *best = NULL;
    for (struct cuda_copy *copy = copies->each; copy < copies->each + copies->count; copy++) {
        judge(copies, copy, need);
        if (is_usable(copy, CUDA_NVRTC) && (!best || advantage(copy, best, need))) best = copy;
    }
    return best;
}

static void describe(const struct cuda_copy *copy, const char *verdict, struct error *line) {
    const char *name = copy->library == CUDA_NVRTC ? "NVRTC" : "nvJitLink";
    error_set(line, UOPD_DEVICE, "%s", verdict);
    if (copy->version)
        error_locate(line, "%s %d.%d, %s", name, VERSION(copy->version), copy->path);
    else
        error_locate(line, "%s, %s", name, copy->path);
}

static const char *verdict_on(const struct cuda_copy *copy, const struct cuda_copy *nvrtc,
                              const struct cuda_copy *linker, struct need need) {
    if (copy == nvrtc || copy == linker) return "chosen";
    if (copy->refusal.status != UOPD_OK) return copy->refusal.text;
    if (!nvrtc) return "there is no NVRTC to go with it";
    if (copy->library == CUDA_LINKER) return "another is as near to the chosen NVRTC, or nearer";
    const char *reason = advantage(nvrtc, copy, need);
    return reason ? reason : "one as good was found first";
}

static bool fail_to_choose(const struct cuda_copies *copies, struct need need,
                           struct error *error) {
    if (MAJOR(need.driver) < MAJOR(OLDEST_VERSION))
        return fail(error, UOPD_DEVICE,
                    "the driver is that of CUDA %d.%d, and uopd needs CUDA 12's (525) or later",
                    VERSION(need.driver));
    struct error first = {.text = "cannot find libnvrtc"};
    for (size_t i = copies->count; i-- > 0;)
        if (copies->each[i].library == CUDA_NVRTC)
            describe(&copies->each[i], copies->each[i].refusal.text, &first);
    int major = MAJOR(need.driver) > 12 && need.card >= OLDEST_CARD_OF_CUDA_13 ? 13 : 12;
    return fail(error, UOPD_DEVICE,
                "%s; run `pip install 'uopd[cu%d]'`, or name a toolkit of CUDA %d in CUDA_PATH",
                first.text, major, major);
}

bool cuda_choose(const struct platform *platform, struct cuda_choice *choice, struct bytes *reasons,
                 struct error *error) {
    const char *number = strchr(platform->architecture, '_');
    struct need need = {platform->version ? platform->version : INT_MAX,
                        number ? (int)strtol(number + 1, NULL, 10) : 0};
    struct cuda_copies *copies = cuda_copies_find();
    if (!copies) return fail_memory(error);
    const struct cuda_copy *nvrtc = best_nvrtc(copies, need);
    const struct cuda_copy *linker = nvrtc ? linker_for(copies, nvrtc) : NULL;
    for (const struct cuda_copy *copy = copies->each; copy < copies->each + copies->count; copy++) {
        struct error line;
        describe(copy, verdict_on(copy, nvrtc, linker, need), &line);
        bytes_print(reasons, "%s\n", line.text);
    }
    bool chosen = linker || fail_to_choose(copies, need, error);
    if (linker) {
        memcpy(choice->files.compiler, nvrtc->path, sizeof choice->files.compiler);
        memcpy(choice->files.linker, linker->path, sizeof choice->files.linker);
        choice->lacks_tma = lacks_tma(nvrtc, need);
        if (choice->lacks_tma)
            bytes_print(reasons,
                        "large matmuls and attention are faster with CUDA %d.%d or later\n",
                        VERSION(OLDEST_WITH_TMA));
    }
    cuda_copies_free(copies);
    return chosen;
}

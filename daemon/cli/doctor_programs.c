/* The doctor's checks of the tiers. They run programs as a client does, on a private server. */
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/cli/doctor.h"
#include "daemon/cli/listener.h"
#include "daemon/serve/server.h"
#include "device/drivers/device.h"

enum { BLOCKS = 24, THREADS = 64, SHORT_ROUNDS = 3, LONG_ROUNDS = 100000, NATIVE_TRIES = 200 };

/* Each thread stirs its index for some rounds and adds its neighbour's result, which it gets by a
 * shuffle. The block then sums those through local memory. */
static const char STIR[] = "%0 = buffer u32 24\n%1 = scalar i32 0 100000\n%2 = const i32 24\n"
                           "%3 = block i32 %2 0\n%4 = thread i32 0 64\n%5 = private u32 2\n"
                           "%6 = local u32 64\n%7 = const i32 0\n%8 = const u32 2654435761\n"
                           "%9 = add i32 %3 %4\n%10 = cast u32 %9\n"
                           "%11 = range i32 %1\n%12 = load u32 %5 %7\n%13 = xor u32 %12 %10\n"
                           "%14 = mul u32 %13 %8\nstore %5 %7 %14\nend %11\n"
                           "%15 = load u32 %5 %7\n%16 = shuffle u32 %15 1\n%17 = mul u32 %16 %10\n"
                           "store %6 %4 %17\nbarrier\n%18 = const i32 64\n"
                           "%19 = range i32 %18\n%20 = load u32 %6 %19\n%21 = load u32 %5 %7 1\n"
                           "%22 = add u32 %20 %21\nstore %5 %7 %22 1\nend %19\n"
                           "%23 = load u32 %5 %7 1\n%24 = eq bool %4 %7\nstore %0 %3 %23 %24\n";

static uint32_t stirred(uint32_t block, int64_t rounds) {
    uint32_t sum = 0;
    for (uint32_t thread = 0; thread < THREADS; thread++) {
        uint32_t value = 0;
        for (int64_t i = 0; i < rounds; i++) value = (value ^ (block + (thread ^ 1))) * 2654435761U;
        sum += value * (block + thread);
    }
    return sum;
}

static bool succeeded(enum uopd_status status, struct error *error) {
    return status == UOPD_OK || fail(error, status, "%s", uopd_error());
}

/* The server ends with this process. */
static bool start_server(struct examination *examination, const char *device, enum tier_policy tier,
                         uopd_session **session) {
    static unsigned servers;
    struct error *error = &examination->said;
    struct listener listener;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d-%u", examination->folder, getpid(), servers++);
    if (!listener_open(&listener, path, NULL, error)) return false;
    pid_t server = fork();
    if (server < 0) return fail(error, UOPD_DEVICE, "cannot start a server: %s", strerror(errno));
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGPIPE, SIG_IGN);
        _exit(server_run(&(struct settings){.device = device, .tier = tier}, listener.socket));
    }
    close(listener.socket);
    return succeeded(uopd_connect(path, session), error);
}

/* A program that writes one buffer, and may take a scalar. */
struct trial {
    uopd_session *session;
    struct uopd_call call;
    struct uopd_view view;
    struct uopd_scalar scalar;
};

static bool prepare(struct trial *trial, const char *text, uint64_t size, struct error *error) {
    trial->call.view_count = 1;
    trial->view.size = size;
    return succeeded(uopd_program_create(trial->session, text, &trial->call.program), error) &&
           succeeded(uopd_buffer_create(trial->session, size, &trial->view.buffer), error);
}

static bool run(const struct trial *trial, void *result, struct error *error) {
    struct uopd_batch batch = {.calls = &trial->call,
                               .views = &trial->view,
                               .scalars = &trial->scalar,
                               .call_count = 1,
                               .view_count = 1,
                               .scalar_count = trial->call.scalar_count};
    memset(result, 0xff, trial->view.size);
    return succeeded(uopd_write(trial->session, &trial->view, result), error) &&
           succeeded(uopd_run(trial->session, &batch, NULL), error) &&
           succeeded(uopd_read(trial->session, &trial->view, result), error);
}

static bool has_used(uopd_session *session, const char *tier) {
    char *text;
    if (uopd_status_json(session, &text) != UOPD_OK) return false;
    json_t *status = json_loads(text, 0, NULL);
    bool used = json_integer_value(json_object_get(json_object_get(status, "items"), tier)) > 0;
    json_decref(status);
    free(text);
    return used;
}

/* Runs the program up to `tries` times, until it has run on the tier. */
static bool check_tier(struct examination *examination, enum tier_policy policy, const char *tier,
                       int64_t rounds, unsigned tries) {
    struct error *error = &examination->said;
    struct trial trial = {.call.scalar_count = 1, .scalar.value = rounds};
    uint32_t expected[BLOCKS], sums[BLOCKS];
    if (!start_server(examination, examination->device, policy, &trial.session) ||
        !prepare(&trial, STIR, sizeof sums, error))
        return false;
    if (tries > 1 && strcmp(uopd_device(trial.session)->driver, "cpu") == 0)
        return pass(examination, "a CPU has no such tier");
    for (uint32_t block = 0; block < BLOCKS; block++) expected[block] = stirred(block, rounds);
    for (; tries; tries--, usleep(50000 * examination->patience)) {
        if (!run(&trial, sums, error)) return false;
        for (uint32_t block = 0; block < BLOCKS; block++)
            if (sums[block] != expected[block])
                return fail(error, UOPD_DEVICE, "block %u gave %#x and not %#x", block, sums[block],
                            expected[block]);
        if (has_used(trial.session, tier))
            return pass(examination, "a loop, a shuffle and a sum through local memory are right");
    }
    return fail(error, UOPD_DEVICE, "the results are right, but came from another tier");
}

bool check_interpreted(struct examination *examination) {
    return check_tier(examination, TIER_INTERPRET, "interpreted", SHORT_ROUNDS, 1);
}

bool check_compiled(struct examination *examination) {
    return check_tier(examination, TIER_COMPILE, "compiled", SHORT_ROUNDS, 1);
}

/* A long program is tried as a native launch, once that has compiled. */
bool check_native(struct examination *examination) {
    return check_tier(examination, TIER_COMPILE, "native", LONG_ROUNDS, NATIVE_TRIES);
}

/* Defines %name as a vector of integers below 7, which every dtype holds, and sums, exactly.
 * Threads 16 apart hold the same where the layout says so. */
static void print_fragment(struct bytes *text, unsigned name, unsigned dtype, unsigned lanes,
                           const char *map) {
    const char *type = dtype_info[dtype].name;
    for (unsigned lane = 0, n = name + 1; lane < lanes; lane++, n += 4)
        bytes_print(text,
                    "%%%u = const i32 %u\n%%%u = mul i32 %%%u %%%u\n%%%u = mod i32 %%%u %%4\n"
                    "%%%u = cast %s %%%u\n",
                    n, name + lane * lane * 3 + lane, n + 1, n, strstr(map, "--") ? 3 : 1, n + 2,
                    n + 1, n + 3, type, n + 2);
    bytes_print(text, "%%%u = stack %sx%u", name, type, lanes);
    for (unsigned lane = 0; lane < lanes; lane++) bytes_print(text, " %%%u", name + 4 + lane * 4);
    bytes_print(text, "\n");
}

static void print_matmul(struct bytes *text, const struct matrix_form *form) {
    const struct layout_info *layout = &layout_info[form->layout];
    const char *type = dtype_info[form->out].name;
    unsigned lanes = layout->lanes[2];
    bytes_print(text,
                "%%0 = buffer %s %u\n%%1 = thread i32 0 %u\n%%2 = const i32 16\n"
                "%%3 = mod i32 %%1 %%2\n%%4 = const i32 7\n%%5 = const i32 %u\n"
                "%%6 = mul i32 %%1 %%5\n",
                type, layout->threads * lanes, layout->threads, lanes);
    for (unsigned i = 0; i < 3; i++)
        print_fragment(text, 100 * (i + 1), i < 2 ? form->in : form->out, layout->lanes[i],
                       layout->map[i]);
    bytes_print(text, "%%7 = wmma %sx%u %%100 %%200 %%300 %s\nstore %%0 %%6 %%7\n", type, lanes,
                layout->name);
}

/* The CPU emulates each instruction from its layout, and so is the judge. */
bool check_matrices(struct examination *examination) {
    static struct device device;
    struct error *error = &examination->said;
    struct trial trials[2] = {0};
    if (!start_server(examination, examination->device, TIER_INTERPRET, &trials[0].session) ||
        !start_server(examination, "cpu:gpu", TIER_INTERPRET, &trials[1].session) ||
        !device_open(&device, examination->device, 0, error))
        return false;
    const struct matrix_form *form = device.target.forms;
    for (; form->in != DTYPE_VOID; form++) {
        const struct layout_info *layout = &layout_info[form->layout];
        char results[2][64 * PROGRAM_MAX_LANES * sizeof(float)];
        size_t size = layout->threads * layout->lanes[2] * dtype_info[form->out].size;
        struct bytes text = {0};
        print_matmul(&text, form);
        bool ok = !text.failed || fail_memory(error);
        for (int i = 0; ok && i < 2; i++)
            ok = prepare(&trials[i], text.data, size, error) && run(&trials[i], results[i], error);
        bytes_free(&text);
        if (!ok || (memcmp(results[0], results[1], size) != 0 &&
                    !fail(error, UOPD_DEVICE, "the product is wrong")))
            return fail_at(error, "%s, from %s to %s", layout->name, dtype_info[form->in].name,
                           dtype_info[form->out].name);
    }
    if (form == device.target.forms) return pass(examination, "it has no matrix instructions");
    return pass(examination, "%td instructions agree with the CPU", form - device.target.forms);
}

/* Fails each host allocation in turn, the client's and the daemon's alike. The test binary is
 * linked with these functions wrapped (tests/fuzz.mk). Leaks show in the build with sanitizers. */
#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/daemon/calls.h"

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

static atomic_long countdown; /* the allocation that takes it from 1 to 0 fails */

#define WRAP(name, failure, parameters, ...)                                                       \
    void *__real_##name parameters, *__wrap_##name parameters;                                     \
    void *__wrap_##name parameters {                                                               \
        if (countdown <= 0 || countdown-- != 1) return __real_##name(__VA_ARGS__);                 \
        return errno = ENOMEM, failure;                                                            \
    }
WRAP(malloc, NULL, (size_t size), size)
WRAP(calloc, NULL, (size_t count, size_t size), count, size)
WRAP(realloc, NULL, (void *old, size_t size), old, size)
WRAP(mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int file, off_t offset), at,
     size, access, flags, file, offset)

enum { THREADS = 32 };

/* Each thread takes its neighbour's element, and adds a constant. */
static const char swap[] = "%%0 = buffer i32 32\n%%1 = buffer i32 32\n%%2 = thread i32 0 32\n"
                           "%%3 = load i32 %%1 %%2\n%%4 = shuffle i32 %%3 1\n%%5 = const i32 %ld\n"
                           "%%6 = add i32 %%4 %%5\nstore %%0 %%2 %%6\n";

struct job {
    uopd_session *session;
    struct uopd_view views[4];
    struct uopd_call calls[2];
    long constant; /* a new one makes new code to compile */
};

#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum uopd_status status = (call);                                                          \
        if (status != UOPD_OK) return status;                                                      \
    } while (0)

static enum uopd_status prepare(struct job *job, const char *socket) {
    int32_t elements[THREADS];
    char text[sizeof swap + 20];
    for (int i = 0; i < THREADS; i++) elements[i] = 100 * i;
    snprintf(text, sizeof text, swap, job->constant);
    TRY(uopd_connect(socket, &job->session));
    for (unsigned i = 0; i < 2; i++) {
        job->views[i].size = sizeof elements;
        TRY(uopd_buffer_create(job->session, sizeof elements, &job->views[i].buffer));
        job->views[3 - i] = job->views[i];
        job->calls[i].view_count = 2;
    }
    TRY(uopd_write(job->session, &job->views[1], elements));
    TRY(uopd_synchronize(job->session)); /* so that the two sides allocate in a steady order */
    return uopd_program_create(job->session, text, &job->calls[0].program);
}

/* Swaps and copies back, once directly and once by a replay. */
static enum uopd_status perform(struct job *job) {
    struct uopd_batch batch = {job->calls, job->views, .call_count = 2, .view_count = 4};
    int32_t elements[THREADS];
    uint32_t stored;
    char *json;
    TRY(uopd_run(job->session, &batch, NULL));
    TRY(uopd_batch_create(job->session, &batch, &stored));
    TRY(uopd_batch_run(job->session, stored, &(struct uopd_arguments){0}, NULL));
    TRY(uopd_read(job->session, &job->views[1], elements));
    for (int i = 0; i < THREADS; i++) cr_assert_eq(elements[i], 100 * i + 2 * job->constant);
    TRY(uopd_status_json(job->session, &json));
    expect_text(json, "\"sessions\"");
    free(json);
    return UOPD_OK;
}

static unsigned count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    unsigned count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* Returns whether there were as many as `nth` allocations. */
static bool end_failing(enum uopd_status status, long nth) {
    bool failed = atomic_exchange(&countdown, 0) <= 0;
    cr_expect(status == UOPD_OK ||
                  (failed && (status == UOPD_NO_MEMORY || status == UOPD_DISCONNECTED)),
              "allocation %ld: status %d: %s", nth, status, uopd_error());
    return failed;
}

static void expect_served(const char *socket) {
    struct job job = {0};
    assert_ok(prepare(&job, socket));
    assert_ok(perform(&job));
    uopd_disconnect(job.session);
}

static void expect_no_leak(void) {
    cr_expect(!__lsan_do_recoverable_leak_check || !__lsan_do_recoverable_leak_check());
}

Test(allocations, each_can_fail_from_the_start_of_the_daemon_to_a_result) {
    struct settings settings = {.device = "cpu:gpu", .tier = TIER_INTERPRET, .workgroups = 2};
    json_set_alloc_funcs(__wrap_malloc, free);
    unsigned descriptors = 0;
    long nth = 0;
    for (bool more = true; more;) {
        struct job job = {.constant = ++nth};
        countdown = nth;
        const char *socket = inner_daemon_start(settings);
        enum uopd_status status = socket ? prepare(&job, socket) : UOPD_NO_MEMORY;
        more = end_failing(status == UOPD_OK ? perform(&job) : status, nth);
        if (job.session) uopd_disconnect(job.session);
        if (!socket) continue;
        expect_served(socket);
        cr_assert(inner_daemon_stop());
        if (!descriptors) descriptors = count_descriptors(); /* libuv keeps a few for good */
    }
    cr_expect_gt(nth, 50);
    cr_expect_eq(count_descriptors(), descriptors);
    expect_no_leak();
}

Test(allocations, each_can_fail_while_a_program_is_compiled) {
    const char *socket = inner_daemon_start(
        (struct settings){.device = "cpu", .tier = TIER_COMPILE, .workgroups = 1});
    cr_assert(socket);
    long nth = 0;
    for (bool more = true; more;) {
        struct job job = {.constant = ++nth};
        assert_ok(prepare(&job, socket));
        countdown = nth;
        more = end_failing(perform(&job), nth);
        uopd_disconnect(job.session);
    }
    cr_expect_gt(nth, 10);
    expect_served(socket);
    cr_assert(inner_daemon_stop());
    expect_no_leak();
}

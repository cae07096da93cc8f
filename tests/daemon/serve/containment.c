/* What a program cannot do to the worker or to other sessions, on either tier. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/daemon/calls.h"

#define SCATTER                                                                                    \
    "program scatter\n%0 = buffer i32 4\n%1 = buffer i32 1\n%2 = const i32 0\n"                    \
    "%3 = load i32 %1 %2\n"

static void expect_fault(uopd_session *session, const char *text, int32_t index,
                         const char *message) {
    int32_t elements[12] = {0}, after[COUNT_OF(elements)];
    struct uopd_view whole = buffer_with(session, elements, sizeof elements);
    struct uopd_view views[] = {{whole.buffer, 0, 16, 16}, buffer_with(session, &index, 4)};
    call_text(session, text, views, 2);
    expect_status(uopd_synchronize(session), UOPD_FAULT, message);
    assert_ok(uopd_read(session, &whole, after));
    cr_expect_arr_eq(after, elements, sizeof after);
}

static void fail_checks(uopd_session *session) {
    static const int32_t outside[] = {4, -1, INT32_MIN, INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        expect_fault(session, SCATTER "store %0 %3 %3", outside[i],
                     "call 0 (scatter), uop 4: a store to buffer 0 (4 i32) was out of bounds");
    expect_fault(session, SCATTER "%4 = load i32x2 %0 %3\nstore %0 %2 %4", 3,
                 "uop 4: a load from buffer 0 (4 i32)");
    expect_fault(session, SCATTER "%4 = local i32 8\n%5 = load i32 %4 %3\nstore %0 %2 %5", 8,
                 "uop 5: a load from local memory (8 i32)");
    expect_fault(session, SCATTER "%4 = private i32 2\nstore %4 %3 %3", 2,
                 "uop 5: a store to private memory (2 i32)");
    /* The CPU emulates the shuffle, with uops of its own. */
    expect_fault(session, SCATTER "%4 = thread i32 0 32\n%5 = shuffle i32 %3 1\nstore %0 %5 %3", 4,
                 "uop 6: a store to buffer 0 (4 i32)");
}

Test(containment, a_failed_check_names_the_access_and_leaves_it_out) {
    on_each_tier(fail_checks);
}

/* The second copies out its memory, which it has never written. */
#define MEMORIES                                                                                   \
    "%0 = buffer u32 1024\n%1 = local u32 1024\n%2 = private u32 1024\n%3 = const i32 1024\n"      \
    "%4 = range i32 %3\n%5 = load u32 %0 %4\n%6 = load u32 %1 %4\n%7 = load u32 %2 %4\n"
static const char *const leaves_bytes = MEMORIES "store %1 %4 %5\nstore %2 %4 %5\nend %4";
static const char *const finds_bytes = MEMORIES "%8 = or u32 %6 %7\nstore %0 %4 %8\nend %4";

static void look_for_leftovers(uopd_session *session) {
    static uint32_t secret[1024], found[1024], zeros[1024];
    memset(secret, 0x5a, sizeof secret);
    struct uopd_view secrets = buffer_with(session, secret, sizeof secret);
    call_text(session, leaves_bytes, &secrets, 1);
    assert_ok(uopd_buffer_destroy(session, secrets.buffer));
    assert_ok(uopd_synchronize(session));

    uopd_session *other = second_session();
    struct uopd_view view = buffer_with(other, NULL, sizeof found);
    assert_ok(uopd_read(other, &view, found));
    cr_expect_arr_eq(found, zeros, sizeof found, "a new buffer holds old bytes");
    call_text(other, finds_bytes, &view, 1);
    assert_ok(uopd_read(other, &view, found));
    cr_expect_arr_eq(found, zeros, sizeof found, "local or private memory holds old bytes");
    uopd_disconnect(other);
}

Test(containment, no_memory_shows_what_another_session_left) {
    on_each_tier(look_for_leftovers);
}

/* Each counts its rounds in its buffer, which shows that it has begun. */
#define ENDLESS(open, inside, close)                                                               \
    "%0 = buffer u64 32\n%1 = thread i32 0 32\n%2 = const u64 1\n%3 = const bool 1\n"              \
    "%4 = const i64 9000000000000000000\n" open "\n%10 = load u64 %0 %1\n%11 = add u64 %10 %2\n"   \
    "store %0 %1 %11\n" inside "\n" close
static const char *const endless[] = {
    ENDLESS("%5 = loop", "", "end %5 %3"),
    ENDLESS("%5 = range i64 %4", "barrier", "end %5"),
    ENDLESS("%5 = range i64 %4", "%12 = shuffle u64 %11 1", "end %5"),
    ENDLESS("%5 = range i64 %4\nbarrier\n%6 = loop", "", "end %6 %3\nbarrier\nend %5"),
};

static void cancel_once_begun(uopd_session *session, const char *text) {
    struct uopd_view view = buffer_with(session, NULL, 32 * sizeof(uint64_t));
    uint64_t rounds[32] = {0};
    for (useconds_t wait = 50000; !rounds[0]; wait *= 2) {
        call_text(session, text, &view, 1);
        usleep(wait);
        assert_ok(uopd_cancel(session));
        cr_assert_eq(uopd_synchronize(session), UOPD_CANCELLED);
        assert_ok(uopd_read(session, &view, rounds));
    }
}

static void cancel_endless_loops(uopd_session *session) {
    for (size_t i = 0; i < COUNT_OF(endless); i++) cancel_once_begun(session, endless[i]);
}

Test(containment, endless_loops_can_be_cancelled_with_and_without_barriers) {
    unsetenv("TEST_DEVICE"); /* a failure here would hang the card */
    on_each_tier(cancel_endless_loops);
}

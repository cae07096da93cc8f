/* What tests share that run programs on an inner daemon. */
#ifndef UOPD_TESTS_CALLS_H
#define UOPD_TESTS_CALLS_H

#include "tests/daemon/inner_daemon.h"
#include "tests/protocol/expect.h"

#define assert_ok(call) cr_assert_eq(call, UOPD_OK, "%s", uopd_error())

/* `call` must return `status`, with a message that has `part`. */
#define expect_status(call, status, part)                                                          \
    do {                                                                                           \
        cr_expect_eq(call, status, "the status is not " #status);                                  \
        expect_text(uopd_error(), part);                                                           \
    } while (0)

/* Runs `test` with a session of a new daemon on one workgroup, once for each tier. */
void on_each_tier(void (*test)(uopd_session *session));

/* Another session with the daemon of on_each_tier. */
uopd_session *second_session(void);

/* A new buffer that holds `data`, or with NULL zeros. */
struct uopd_view buffer_with(uopd_session *session, const void *data, size_t size);

/* Creates a program that takes no scalars, and sends one call of it. */
void call_text(uopd_session *session, const char *text, const struct uopd_view *views,
               uint32_t view_count);

#endif

#include "tests/daemon/calls.h"

#include <stdlib.h>

static const char *socket_path;

uopd_session *second_session(void) {
    uopd_session *session;
    assert_ok(uopd_connect(socket_path, &session));
    return session;
}

void on_each_tier(void (*test)(uopd_session *session)) {
    const char *card = getenv("TEST_DEVICE"), *device = card && *card ? card : "cpu:gpu";
    for (enum tier_policy tier = TIER_INTERPRET; tier <= TIER_COMPILE; tier++) {
        struct settings settings = {.device = device, .tier = tier, .workgroups = 1};
        cr_assert(socket_path = inner_daemon_start(settings));
        uopd_session *session = second_session();
        test(session);
        uopd_disconnect(session);
        cr_assert(inner_daemon_stop());
    }
}

struct uopd_view buffer_with(uopd_session *session, const void *data, size_t size) {
    struct uopd_view view = {.size = size};
    assert_ok(uopd_buffer_create(session, size, &view.buffer));
    if (data) assert_ok(uopd_write(session, &view, data));
    return view;
}

void call_text(uopd_session *session, const char *text, const struct uopd_view *views,
               uint32_t view_count) {
    struct uopd_call call = {.view_count = view_count};
    struct uopd_batch batch = {&call, views, .call_count = 1, .view_count = view_count};
    assert_ok(uopd_program_create(session, text, &call.program));
    assert_ok(uopd_run(session, &batch, NULL));
}

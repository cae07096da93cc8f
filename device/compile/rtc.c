#include "device/compile/rtc.h"

#include <string.h>

bool rtc_fetch(const struct rtc_output *output, void *handle, struct bytes *out) {
    size_t size = 0;
    char *room = output->size(handle, &size) == 0 && size ? bytes_reserve(out, size) : NULL;
    if (!room || output->get(handle, room) != 0) return false;
    room[size] = '\0';
    out->size += size;
    return true;
}

bool rtc_fail(const struct rtc_output *log, void *handle, int code, struct error *error) {
    struct bytes text = {0};
    const char *start = handle && rtc_fetch(log, handle, &text) ? text.data : "";
    if (strstr(start, "error")) start = strstr(start, "error");
    error_set(error, UOPD_DEVICE, "the compiler failed with code %d: %s", code, start);
    bytes_free(&text);
    return false;
}

bool rtc_compile(const struct rtc *rtc, const struct rtc_output *output, const char *source,
                 const char *const *options, size_t option_count, struct bytes *object,
                 struct error *error) {
    void *program = NULL;
    int code = rtc->create(&program, source, "uopd", 0, NULL, NULL);
    if (!code) code = rtc->compile(program, (int)option_count, options);
    bool ok =
        (!code && rtc_fetch(output, program, object)) || rtc_fail(&rtc->log, program, code, error);
    if (program) rtc->destroy(&program);
    return ok;
}

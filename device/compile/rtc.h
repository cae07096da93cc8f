/* Run-time compilers: NVRTC and hiprtc, which share an interface. */
#ifndef UOPD_RTC_H
#define UOPD_RTC_H

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

/* How to get a result out of a compiler's or linker's handle. */
struct rtc_output {
    int (*size)(void *handle, size_t *size);
    int (*get)(void *handle, char *data);
};

/* Bound by symbols_bind, from RTC_NAMES(prefix). */
struct rtc {
    int (*version)(int *major, int *minor);
    int (*create)(void **program, const char *source, const char *name, int header_count,
                  const char *const *headers, const char *const *header_names);
    int (*compile)(void *program, int option_count, const char *const *options);
    int (*destroy)(void **program);
    struct rtc_output log;
};
#define RTC_NAMES(prefix)                                                                          \
    prefix "Version", prefix "CreateProgram", prefix "CompileProgram", prefix "DestroyProgram",    \
        prefix "GetProgramLogSize", prefix "GetProgramLog"

bool rtc_fetch(const struct rtc_output *output, void *handle, struct bytes *out);

/* Fails with the log's first error. */
bool rtc_fail(const struct rtc_output *log, void *handle, int code, struct error *error);

bool rtc_compile(const struct rtc *rtc, const struct rtc_output *output, const char *source,
                 const char *const *options, size_t option_count, struct bytes *object,
                 struct error *error);

#endif

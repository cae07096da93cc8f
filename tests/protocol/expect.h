/* What the protocol's tests share. */
#ifndef UOPD_TESTS_EXPECT_H
#define UOPD_TESTS_EXPECT_H

#include <criterion/criterion.h>
#include <string.h>

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"

#define TEXT(string) ((struct cursor){string, strlen(string)})

#define expect_text(text, part)                                                                    \
    cr_expect(strstr(text, part), "\"%s\" does not have \"%s\"", text, part)

/* `call` takes `&error`, and must fail with a message that has `part`. */
#define expect_refusal(call, part)                                                                 \
    do {                                                                                           \
        struct error error = {0};                                                                  \
        cr_expect(!(call), "no failure where \"%s\" was due", part);                               \
        expect_text(error.text, part);                                                             \
    } while (0)

#define assert_success(call)                                                                       \
    do {                                                                                           \
        struct error error = {0};                                                                  \
        cr_assert(call, "%s", error.text);                                                         \
    } while (0)

#endif

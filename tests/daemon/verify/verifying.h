/* Verifies programs given as text. */
#ifndef UOPD_TESTS_VERIFYING_H
#define UOPD_TESTS_VERIFYING_H

#include "daemon/verify/verify.h"
#include "tests/protocol/expect.h"

static inline bool verify_text(const char *text, struct verified *verified, struct error *error) {
    struct program program;
    cr_assert(program_parse(text, strlen(text), &program, error), "%s", error->text);
    return verify(&program, PROGRAM_MAX_LOCAL_BYTES, verified, error);
}

/* The caller frees it. */
static inline struct verified accepted(const char *text) {
    struct verified verified;
    assert_success(verify_text(text, &verified, &error));
    return verified;
}

/* What was proved of the program's last uop. */
static inline struct fact last_fact(const char *text) {
    struct verified verified = accepted(text);
    struct fact fact = verified.facts[verified.program.count - 1];
    verified_free(&verified);
    return fact;
}

struct refusal {
    const char *text, *message;
};

static inline void expect_refused(const char *text, const char *message) {
    struct verified verified;
    expect_refusal(verify_text(text, &verified, &error), message);
    verified_free(&verified);
}

#define EXPECT_REFUSALS(...)                                                                       \
    do {                                                                                           \
        static const struct refusal cases[] = {__VA_ARGS__};                                       \
        for (size_t i = 0; i < COUNT_OF(cases); i++)                                               \
            expect_refused(cases[i].text, cases[i].message);                                       \
    } while (0)

#endif

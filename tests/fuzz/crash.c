#include <signal.h>
#include <unistd.h>

#include "tests/fuzz/choices.h"

static const uint64_t *current_seed;

static void on_crash(int number) {
    dprintf(STDERR_FILENO, "signal %d at seed %lu\n", number, *current_seed);
    raise(number);
}

void name_seed_on_crash(const uint64_t *seed) {
    static const int signals[] = {SIGABRT, SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = (int)SA_RESETHAND};
    current_seed = seed;
    for (size_t i = 0; i < COUNT_OF(signals); i++) sigaction(signals[i], &action, NULL);
}

#include "tests/fuzz/campaign.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

struct campaign parse_arguments(int argc, char **argv) {
    static const char *const tiers[] = {
        [TIER_AUTO] = "auto", [TIER_INTERPRET] = "interpret", [TIER_COMPILE] = "compile"};
    for (enum tier_policy tier = 0; argc == 5 && tier < COUNT_OF(tiers); tier++)
        if (strcmp(argv[2], tiers[tier]) == 0)
            return (struct campaign){{.device = argv[1], .tier = tier},
                                     strtoull(argv[3], NULL, 10),
                                     strtoull(argv[4], NULL, 10)};
    fprintf(stderr, "usage: %s DEVICE auto|interpret|compile FIRST_SEED COUNT\n", argv[0]);
    exit(2);
}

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

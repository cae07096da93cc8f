/* What the programs that run through a range of seeds share. */
#ifndef UOPD_TESTS_CAMPAIGN_H
#define UOPD_TESTS_CAMPAIGN_H

#include "daemon/serve/server.h"
#include "tests/fuzz/choices.h"

struct campaign {
    struct settings settings;
    uint64_t first_seed, count;
};

/* Reads DEVICE TIER FIRST_SEED COUNT, or exits with that usage. */
struct campaign parse_arguments(int argc, char **argv);

/* If the process dies of a signal, it first says which seed it was at. */
void name_seed_on_crash(const uint64_t *seed);

#endif

/* The `uopd` program: picks a subcommand. */
#include <stdio.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/release.h"
#include "protocol/wire/wire.h"

#define COMMAND_ROW(name, summary) {#name, summary, command_##name},
static const struct command {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {COMMANDS(COMMAND_ROW)};

static void print_usage(FILE *stream) {
    fputs("usage: uopd COMMAND [OPTION]...\n\n"
          "Runs tinygrad's UOps, from any number of processes, on a resident GPU worker.\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (commands[i].summary)
            fprintf(stream, "  %-9s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`uopd COMMAND --help` lists a command's options; `uopd --version` the version.\n",
          stream);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0) {
        printf("uopd %s (protocol %d)\n", UOPD_RELEASE, WIRE_VERSION);
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0) return commands[i].run(argc - 1, argv + 1);
    log_error("there is no command \"%s\"; `uopd --help` lists them", name);
    return EXIT_USAGE;
}

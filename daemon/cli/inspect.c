/* `uopd inspect`: checks a batch file and shows what it holds. It needs no daemon. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cli/commands.h"
#include "daemon/cli/job.h"
#include "daemon/cli/options.h"
#include "daemon/log.h"

static const char usage[] =
    "usage: uopd inspect BATCH.json [--program NAME]\n\n"
    "Checks a saved model and its weights, and shows its inputs, outputs and programs.\n\n"
    "  --program NAME  print this program's text instead\n\n"
    "Exit codes: 0 done, 2 bad usage, 3 a bad file.\n";

static const struct option options[] = {
    {"program", required_argument, NULL, 'p'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static void print_ports(const char *title, const struct file_ports *ports) {
    printf("\n%s%s\n", title, ports->count ? "" : ": none");
    for (uint32_t i = 0; i < ports->count; i++)
        printf("  %-16s %s\n", ports->ports[i].name, port_describe(&ports->ports[i]).text);
}

static void print_summary(const struct batch_file *file) {
    const struct uopd_device *device = &file->made_for;
    if (device->wave_size)
        printf("made for  %s (%s, waves of %u)\n", device->name, device->architecture,
               device->wave_size);
    printf("weights   %s\n", file->weights ? file->weights : "none");
    for (enum buffer_kind kind = 0; kind < BUFFER_KIND_COUNT; kind++)
        printf("%-9s %lu bytes\n", buffer_kind_names[kind], batch_file_size_of(file, kind));
    printf("calls     %zu\n", file->calls.size / sizeof(struct uopd_call));
    print_ports("inputs", &file->inputs);
    print_ports("outputs", &file->outputs);
    printf("\n%-40s %6s %6s\n", "programs", "uops", "calls");
    for (uint32_t i = 0; i < file->program_count; i++)
        printf("  %-38s %6u %6u\n", file->programs[i].name, file->programs[i].parsed.count,
               file->programs[i].call_count);
}

static bool print_program(const struct batch_file *file, const char *name, struct error *error) {
    for (uint32_t i = 0; i < file->program_count; i++) {
        if (strcmp(file->programs[i].name, name) != 0) continue;
        /* A comment in a stranger's file could hold a terminal's escape codes. */
        for (const char *letter = file->programs[i].text.data; *letter; letter++)
            putchar((unsigned char)*letter >= ' ' || *letter == '\n' ? *letter : ' ');
        putchar('\n');
        return true;
    }
    return fail(error, UOPD_INVALID, "there is no program \"%s\"; leave out --program to list them",
                name);
}

/* The weights come last, so that a file whose weights are missing can still be looked at. */
static bool inspect(const char *path, const char *program, struct error *error) {
    struct batch_file file;
    struct safetensors weights = {.descriptor = -1};
    bool ok = batch_file_read(path, &file, error);
    if (ok && program) {
        ok = print_program(&file, program, error);
    } else if (ok) {
        print_summary(&file);
        fflush(stdout);
        ok = batch_file_open_weights(&file, path, &weights, error);
    }
    safetensors_close(&weights);
    batch_file_free(&file);
    return ok;
}

int command_inspect(int argc, char **argv) {
    const char *program = NULL;
    for (int option; (option = options_next(argc, argv, options, 1)) != -1;) {
        switch (option) {
        case 'p': program = optarg; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    if (optind == argc) {
        log_error("name a batch file; see `uopd inspect --help`");
        return EXIT_USAGE;
    }
    struct error error;
    if (inspect(argv[optind], program, &error)) return EXIT_SUCCESS;
    log_error("%s", error.text);
    return EXIT_BAD_INPUT;
}

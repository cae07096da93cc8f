/* `uopd inspect`: checks a batch file and shows what it holds. It needs no daemon. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/outcome.h"
#include "protocol/base/files.h"
#include "protocol/base/text.h"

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
        printf("  %-16s %s\n", text_shown(ports->ports[i].name).text,
               port_describe(&ports->ports[i]).text);
}

static void print_entry(const struct batch_file *file, const struct file_entry *entry) {
    if (file->entry_count > 1) printf("\nentry     %s\n", text_shown(entry->name).text);
    printf("calls     %u\n", entry_batch(entry).call_count);
    print_ports("inputs", &entry->inputs);
    print_ports("outputs", &entry->outputs);
}

static void print_summary(const struct batch_file *file) {
    const struct uopd_device *device = &file->made_for;
    if (device->wave_size) printf("made for  %s\n", text_shown(describe_device(device).text).text);
    printf("weights   %s\n", file->weights ? text_shown(file->weights).text : "none");
    for (enum buffer_kind kind = 0; kind < BUFFER_POOL; kind++)
        if (kind != BUFFER_EXTERNAL || batch_file_size_of(file, kind))
            printf("%-9s %lu bytes\n", buffer_kind_names[kind], batch_file_size_of(file, kind));
    for (uint32_t i = 0; i < file->entry_count; i++) print_entry(file, &file->entries[i]);
    printf("\n%-40s %6s %6s\n", "programs", "uops", "calls");
    for (uint32_t i = 0; i < file->program_count; i++)
        printf("  %-38s %6u %6u\n", file->programs[i].name, file->programs[i].parsed.count,
               file->programs[i].call_count);
}

static void print_together(const struct batch_file *file) {
    if (file->callable_count == file->entry_count) return;
    printf("\ntogether  a pool of %lu bytes, for %u clients and %u pages\n",
           batch_file_size_of(file, BUFFER_POOL), MAX(file->pool.slots, 1) - 1,
           MAX(file->pool.pages, 1) - 1);
    for (const struct file_entry *entry = file->entries + file->callable_count;
         entry < file->entries + file->entry_count; entry++)
        printf("  %-16s %3u rows, %u calls\n", text_shown(file->entries[entry->solo - 1].name).text,
               entry->rows, entry_batch(entry).call_count);
}

static bool print_program(const struct batch_file *file, const char *name, struct error *error) {
    for (uint32_t i = 0; i < file->program_count; i++) {
        if (strcmp(file->programs[i].name, name) != 0) continue;
        /* A comment in a stranger's file could hold a terminal's escape codes. */
        for (const char *letter = file->programs[i].text.data; *letter;) {
            size_t length = *letter == '\n' ? 0 : text_control(letter, &(uint32_t){0});
            putchar(length ? ' ' : *letter);
            letter += length ? length : 1;
        }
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
        ok = batch_file_take_together(&file, error) || fail_at(error, "%s", file_label(path));
        if (ok) print_together(&file);
        fflush(stdout);
        ok = ok && weights_open(&file, path, &weights, error);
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
    return inspect(argv[optind], program, &error) ? EXIT_SUCCESS : outcome_of_file(&error);
}

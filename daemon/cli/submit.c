/* `uopd submit`: runs a batch file once, many times, or as a loop on the device. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cli/commands.h"
#include "daemon/cli/job.h"
#include "daemon/cli/options.h"
#include "daemon/cli/values.h"
#include "daemon/log.h"
#include "protocol/base/clock.h"
#include "protocol/base/files.h"
#include "protocol/client/model.h"

enum { LEAST_SIZE_WITH_PROGRESS = 64 << 20, BAR_WIDTH = 30, MAX_REPEAT = 100 * 1000 * 1000 };

static const char usage[] =
    "usage: uopd submit BATCH.json [OPTION]...\n\n"
    "Runs a saved model, and prints the outputs that go to no file.\n"
    "A file called - is standard input or output.\n\n"
    "  --in NAME=FILE.npy    an array input\n"
    "  --in NAME=NUMBER      an integer input\n"
    "  --out NAME=FILE.npy   write an output to a file\n"
    "  --repeat N            run N times, and report the time that a run takes\n"
    "  --json                print one line of JSON\n"
    "  --socket PATH         use this daemon ($UOPD_SOCKET)\n\n"
    "  --loop N              run up to N rounds on the device; print a line of JSON for each\n"
    "  --feed INPUT=OUTPUT   after each round, the output becomes the input\n"
    "  --advance NAME=STEP   after each round, the integer input grows by STEP\n"
    "  --stop OUTPUT=VALUE   end after a round in which the output has this value\n\n"
    "Exit codes: 0 done, 1 the run failed, 2 bad usage, 3 a bad file or input, 4 no daemon.\n";

static const struct option options[] = {
    {"in", required_argument, NULL, BIND_IN},
    {"out", required_argument, NULL, BIND_OUT},
    {"feed", required_argument, NULL, BIND_FEED},
    {"advance", required_argument, NULL, BIND_ADVANCE},
    {"stop", required_argument, NULL, BIND_STOP},
    {"repeat", required_argument, NULL, 'r'},
    {"loop", required_argument, NULL, 'l'},
    {"json", no_argument, NULL, 'j'},
    {"socket", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

struct submission {
    const char *path, *socket;
    struct binding *bindings;
    size_t binding_count;
    uint64_t repeat, rounds; /* 0 unless asked for */
    bool as_json, array_on_stdout;

    struct job job;
    uopd_session *session;
    uopd_model *model;
    uint64_t round;
    double median, slow; /* microseconds; `slow` is the 99th percentile */
};

/* ---- Arguments ---- */

static bool add_binding(struct submission *submission, enum binding_kind kind, char *text,
                        struct error *error) {
    char *equals = strchr(text, '=');
    if (!equals || !equals[1])
        return fail(error, UOPD_INVALID, "expected NAME=VALUE, found \"%s\"", text);
    *equals = '\0';
    submission->bindings[submission->binding_count++] = (struct binding){kind, text, equals + 1};
    return true;
}

static bool parse_count(const char *option, uint64_t most, uint64_t *count, struct error *error) {
    bool ok = parse_number(optarg, false, count, error) &&
              ((*count && *count <= most) || fail(error, UOPD_INVALID, "expected 1 to %lu", most));
    return ok || fail_at(error, "%s", option);
}

static bool take_option(struct submission *submission, int option, struct error *error) {
    switch (option) {
    case 'r': return parse_count("--repeat", MAX_REPEAT, &submission->repeat, error);
    case 'l': return parse_count("--loop", INT64_MAX, &submission->rounds, error);
    case 'j': submission->as_json = true; return true;
    case 's': submission->socket = optarg; return true;
    default: return add_binding(submission, option, optarg, error);
    }
}

static bool check_arguments(struct submission *submission, struct error *error) {
    if (!submission->path) return fail(error, UOPD_INVALID, "name a batch file");
    if (submission->repeat && submission->rounds)
        return fail(error, UOPD_INVALID, "--repeat and --loop do not go together");
    size_t readers = strcmp(submission->path, "-") == 0;
    size_t writers = submission->as_json || submission->rounds;
    for (size_t i = 0; i < submission->binding_count; i++) {
        const struct binding *binding = &submission->bindings[i];
        bool is_dash = strcmp(binding->value, "-") == 0;
        readers += is_dash && binding->kind == BIND_IN;
        writers += is_dash && binding->kind == BIND_OUT;
        submission->array_on_stdout |= is_dash && binding->kind == BIND_OUT;
        if (binding->kind != BIND_IN && binding->kind != BIND_OUT && !submission->rounds)
            return fail(error, UOPD_INVALID, "--feed, --advance and --stop need --loop");
    }
    if (readers > 1) return fail(error, UOPD_INVALID, "only one file can be standard input");
    return writers <= 1 || fail(error, UOPD_INVALID, "an array on standard output must be alone");
}

/* ---- Running ---- */

static void show_progress(uint64_t done, uint64_t total) {
    static const char full[BAR_WIDTH + 1] = "##############################";
    if (total < LEAST_SIZE_WITH_PROGRESS) return;
    fprintf(stderr, "\rloading weights [%-*.*s] %lu of %lu MiB%s", BAR_WIDTH,
            (int)(done * BAR_WIDTH / total), full, done >> 20, total >> 20,
            done == total ? "\n" : "");
}

static bool load(struct submission *submission, struct error *error) {
    struct job *job = &submission->job;
    if (!succeeded(uopd_connect(submission->socket, &submission->session), error)) return false;
    if (!model_load(submission->session, &job->file, &job->weights,
                    isatty(STDERR_FILENO) ? show_progress : NULL, &submission->model, error))
        return fail_at(error, "%s", file_label(submission->path));
    const char *warning = submission->model->info.warning;
    if (warning) log_warning("%s: %s", file_label(submission->path), warning);
    return true;
}

static void print_json_outputs(const struct submission *submission, const void *const *outputs) {
    const struct uopd_model_info *info = &submission->model->info;
    const char *separator = "";
    fputs("\"outputs\": {", stdout);
    for (uint32_t i = 0; i < info->output_count; i++) {
        if (submission->job.output_paths[i]) continue;
        fputs(separator, stdout);
        values_print_json(stdout, &info->outputs[i], outputs[i]);
        separator = ", ";
    }
    puts("}}");
}

static int print_round(void *context, const void *const *outputs) {
    struct submission *submission = context;
    const struct uopd_model_info *info = &submission->model->info;
    for (uint32_t i = 0; i < info->output_count; i++)
        if (submission->job.output_paths[i])
            memcpy(submission->job.outputs[i], outputs[i], info->outputs[i].size);
    printf("{\"round\": %lu, ", submission->round++);
    print_json_outputs(submission, outputs);
    return fflush(stdout);
}

static int compare_times(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static bool run_repeatedly(struct submission *submission, struct error *error) {
    const struct job *job = &submission->job;
    uint64_t count = MAX(submission->repeat, 1), *times = calloc(count, sizeof *times);
    if (!times) return fail_memory(error);
    enum uopd_status status = UOPD_OK;
    for (uint64_t i = 0; !status && i < count; i++) {
        uint64_t start = clock_ns();
        status = uopd_model_run(submission->model, (const void *const *)job->inputs, job->outputs);
        times[i] = clock_ns() - start;
    }
    qsort(times, count, sizeof *times, compare_times);
    uint64_t median = times[count / 2], slow = times[count * 99 / 100];
    submission->median = (double)median / 1e3;
    submission->slow = (double)slow / 1e3;
    free(times);
    return succeeded(status, error);
}

static void print_results(const struct submission *submission) {
    const struct job *job = &submission->job;
    const struct uopd_model_info *info = &submission->model->info;
    if (submission->as_json) {
        fputc('{', stdout);
        if (submission->repeat)
            printf("\"runs\": %lu, \"median_us\": %.2f, \"p99_us\": %.2f, ", submission->repeat,
                   submission->median, submission->slow);
        print_json_outputs(submission, (const void *const *)job->outputs);
        return;
    }
    FILE *stream = submission->array_on_stdout ? stderr : stdout;
    for (uint32_t i = 0; i < info->output_count; i++) {
        if (job->output_paths[i]) continue;
        fprintf(stream, "%s: %s\n", info->outputs[i].name, port_describe(&info->outputs[i]).text);
        values_print(stream, &info->outputs[i], job->outputs[i]);
        fputc('\n', stream);
    }
    if (submission->repeat)
        fprintf(stream, "%lu runs: median %.1f us, 99th percentile %.1f us\n", submission->repeat,
                submission->median, submission->slow);
}

static bool run(struct submission *submission, struct error *error) {
    struct job *job = &submission->job;
    job->loop.rounds = submission->rounds;
    bool ok = submission->rounds
                  ? succeeded(uopd_model_loop(submission->model, (const void *const *)job->inputs,
                                              &job->loop, print_round, submission),
                              error)
                  : run_repeatedly(submission, error);
    if (!ok) return fail_at(error, "%s", file_label(submission->path));
    if (!job_write_outputs(job, &submission->model->info, error)) return false;
    if (!submission->rounds) print_results(submission);
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           fail(error, UOPD_INVALID, "cannot write to standard output: %m");
}

static int submit(struct submission *submission) {
    struct error error;
    bool ok = job_prepare(&submission->job, submission->path, submission->bindings,
                          submission->binding_count, &error) &&
              load(submission, &error) && run(submission, &error);
    uopd_model_destroy(submission->model);
    uopd_disconnect(submission->session);
    job_free(&submission->job);
    if (ok) return EXIT_SUCCESS;
    log_error("%s", error.text);
    if (error.status == UOPD_DISCONNECTED) return EXIT_NO_DAEMON;
    return error.status == UOPD_INVALID ? EXIT_BAD_INPUT : EXIT_FAILURE;
}

static int parse_and_submit(int argc, char **argv, struct submission *submission) {
    struct error error;
    bool ok = true;
    for (int option; ok && (option = options_next(argc, argv, options, 1)) != -1;) {
        if (option == '?') return EXIT_USAGE;
        if (option == 'h') return fputs(usage, stdout) < 0;
        ok = take_option(submission, option, &error);
    }
    submission->path = argv[optind];
    if (ok && check_arguments(submission, &error)) return submit(submission);
    log_error("%s; see `uopd submit --help`", error.text);
    return EXIT_USAGE;
}

int command_submit(int argc, char **argv) {
    struct binding *bindings = calloc((size_t)argc, sizeof *bindings);
    if (!bindings) {
        log_error("out of host memory");
        return EXIT_FAILURE;
    }
    int code = parse_and_submit(argc, argv, &(struct submission){.bindings = bindings});
    free(bindings);
    return code;
}

/* `uopd submit`: runs a model once, many times, over a sequence, or as a loop on the device. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/job.h"
#include "daemon/cli/options.h"
#include "daemon/cli/outcome.h"
#include "daemon/cli/progress.h"
#include "daemon/cli/values.h"
#include "protocol/base/clock.h"
#include "protocol/base/text.h"
#include "protocol/client/model.h"
#include "protocol/client/publish.h"

enum { MAX_REPEAT = 100 * 1000 * 1000 };

static const char usage[] =
    "usage: uopd submit BATCH.json [OPTION]...\n"
    "       uopd submit --model NAME [OPTION]...\n\n"
    "Runs a saved or a resident model, and prints the outputs that go to no file.\n"
    "A file called - is standard input or output.\n\n"
    "  --entry NAME          run this entry, and not the one that the inputs fit\n"
    "  --in NAME=FILE.npy    an array input\n"
    "  --in NAME=NUMBER      an integer input, or an array of one element\n"
    "  --out NAME=FILE.npy   write an output to a file\n"
    "  --repeat N            run N times, and report the time that a run takes\n"
    "  --json                print one line of JSON\n"
    "  --socket PATH         use this daemon ($UOPD_SOCKET)\n\n"
    "  --each NAME=FILE.npy  run once for each row of this array; print a line of JSON for each\n"
    "  --seed N              first start the model's random numbers anew\n"
    "  --save FILE           at the end save the model, or to NAME.safetensors only its state\n\n"
    "  --loop N              run up to N rounds on the device; print a line of JSON for each\n"
    "  --feed INPUT=OUTPUT   after each round, the output becomes the input\n"
    "  --advance NAME=STEP   after each round, the integer input grows by STEP\n"
    "  --stop OUTPUT=VALUE   end after a round in which the output has this value\n\n"
    "Exit codes: 0 done, 1 the run failed, 2 bad usage, 3 a bad file or input, 4 no daemon.\n";

static const struct option options[] = {
    {"in", required_argument, NULL, ASSIGN_IN},
    {"each", required_argument, NULL, ASSIGN_EACH},
    {"out", required_argument, NULL, ASSIGN_OUT},
    {"feed", required_argument, NULL, ASSIGN_FEED},
    {"advance", required_argument, NULL, ASSIGN_ADVANCE},
    {"stop", required_argument, NULL, ASSIGN_STOP},
    {"model", required_argument, NULL, 'm'},
    {"entry", required_argument, NULL, 'n'},
    {"seed", required_argument, NULL, 'd'},
    {"save", required_argument, NULL, 'v'},
    {"repeat", required_argument, NULL, 'r'},
    {"loop", required_argument, NULL, 'l'},
    {"json", no_argument, NULL, 'j'},
    {"socket", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

struct submission {
    const char *path, *name, *entry, *socket, *save;
    struct assignment *assignments;
    size_t assignment_count;
    uint64_t repeat, rounds; /* 0 unless asked for */
    uint64_t seed;
    bool seeded, as_json, array_on_stdout;

    struct batch_file file;
    struct safetensors weights;
    struct job job;
    uopd_session *session;
    struct instance *instance;
    uopd_model *model;
    uint64_t round;      /* how many runs have ended well */
    double median, slow; /* microseconds; `slow` is the 99th percentile */
};

static const char *label_of(const struct submission *submission) {
    return submission->name ? submission->name : file_label(submission->path);
}

/* ---- Arguments ---- */

static bool add_assignment(struct submission *submission, enum assignment_kind kind, char *text,
                           struct error *error) {
    char *equals = strchr(text, '=');
    if (!equals || !equals[1])
        return fail(error, UOPD_INVALID, "expected NAME=VALUE, found \"%s\"", text);
    *equals = '\0';
    submission->assignments[submission->assignment_count++] =
        (struct assignment){kind, text, equals + 1};
    return true;
}

static bool parse_count(const char *option, uint64_t least, uint64_t most, uint64_t *count,
                        struct error *error) {
    bool ok = parse_number(optarg, false, count, error) &&
              ((*count >= least && *count <= most) ||
               fail(error, UOPD_INVALID, "expected %lu to %lu", least, most));
    return ok || fail_at(error, "%s", option);
}

static bool take_option(struct submission *submission, int option, struct error *error) {
    switch (option) {
    case 'r': return parse_count("--repeat", 1, MAX_REPEAT, &submission->repeat, error);
    case 'l': return parse_count("--loop", 1, INT64_MAX, &submission->rounds, error);
    case 'd':
        return submission->seeded = parse_count("--seed", 0, UINT32_MAX, &submission->seed, error);
    case 'j': submission->as_json = true; return true;
    case 's': submission->socket = optarg; return true;
    case 'm': submission->name = optarg; return true;
    case 'n': submission->entry = optarg; return true;
    case 'v': submission->save = optarg; return true;
    default: return add_assignment(submission, option, optarg, error);
    }
}

static bool check_arguments(struct submission *submission, struct error *error) {
    if (!submission->path == !submission->name)
        return fail(error, UOPD_INVALID, "name a batch file, or else a --model");
    if (submission->repeat && submission->rounds)
        return fail(error, UOPD_INVALID, "--repeat and --loop do not go together");
    size_t readers = submission->path && strcmp(submission->path, "-") == 0, writers = 0;
    bool each = false;
    for (size_t i = 0; i < submission->assignment_count; i++) {
        enum assignment_kind kind = submission->assignments[i].kind;
        bool is_dash = strcmp(submission->assignments[i].value, "-") == 0;
        each |= kind == ASSIGN_EACH;
        readers += is_dash && (kind == ASSIGN_IN || kind == ASSIGN_EACH);
        writers += is_dash && kind == ASSIGN_OUT;
        if (kind != ASSIGN_IN && kind != ASSIGN_EACH && kind != ASSIGN_OUT && !submission->rounds)
            return fail(error, UOPD_INVALID, "--feed, --advance and --stop need --loop");
    }
    submission->array_on_stdout = writers;
    if (each && (submission->repeat || submission->rounds))
        return fail(error, UOPD_INVALID, "--each goes with neither --repeat nor --loop");
    if (readers > 1) return fail(error, UOPD_INVALID, "only one file can be standard input");
    return writers + (submission->as_json || submission->rounds || each) <= 1 ||
           fail(error, UOPD_INVALID, "an array on standard output must be alone");
}

/* ---- Getting ready ---- */

/* Fails if `path`, which --save writes, is that of an output or an input. */
static bool save_spares(const struct submission *submission, const char *path,
                        struct error *error) {
    for (size_t i = 0; i < submission->assignment_count; i++) {
        const struct assignment *given = &submission->assignments[i];
        if ((given->kind == ASSIGN_IN || given->kind == ASSIGN_EACH) &&
            file_is_same(given->value, path))
            return fail(error, UOPD_INVALID,
                        "--save would replace %s, which is input \"%s\"; choose another file", path,
                        given->name);
    }
    return job_spares(&submission->job, path, "what --save writes", error);
}

/* A model may be saved over itself, and state over its weights; but neither over half of it. */
static bool save_spares_model(const struct submission *submission, const char *own_weights,
                              const char *new_weights, struct error *error) {
    const char *path = submission->path, *save = submission->save;
    bool harms = names_weights(save)
                     ? file_is_same(save, path)
                     : file_is_same(save, own_weights) ||
                           (new_weights && !file_is_same(save, path) && strcmp(path, "-") != 0 &&
                            file_is_same(new_weights, own_weights));
    return !harms ||
           fail(error, UOPD_INVALID,
                "--save %s would replace one of the model's two files; choose another", save);
}

static bool spares_files(const struct submission *submission, const struct batch_file *file,
                         struct error *error) {
    const struct job *job = &submission->job;
    const char *save = submission->save;
    char weights[32];
    snprintf(weights, sizeof weights, "/proc/self/fd/%d", submission->weights.descriptor);
    if (submission->path && !(job_spares(job, submission->path, "the model", error) &&
                              job_spares(job, weights, "the model's weights", error)))
        return false;
    for (size_t i = 0; i < submission->assignment_count; i++)
        if (submission->assignments[i].kind == ASSIGN_EACH &&
            !job_spares(job, submission->assignments[i].value, "the rows of an --each", error))
            return false;
    if (!save) return true;
    struct bytes saved = {0}; /* the path of the weights beside a saved batch file */
    bool ok = save_spares(submission, save, error) &&
              (names_weights(save) || !file->state.count ||
               ((weights_choose_path(save, &saved, error) || fail_at(error, "--save %s", save)) &&
                save_spares(submission, saved.data, error))) &&
              (!submission->path || save_spares_model(submission, weights, saved.data, error));
    bytes_free(&saved);
    return ok;
}

static bool can_save(const struct submission *submission, struct error *error) {
    struct draft trial = {0};
    bool ok = model_may_save(submission->name, submission->save, error) &&
              draft_open(&trial, submission->save, error);
    draft_close(&trial);
    return ok || fail_at(error, "--save %s", submission->save);
}

static bool prepare(struct submission *submission, struct error *error) {
    if (submission->path &&
        !(batch_file_read(submission->path, &submission->file, error) &&
          weights_open(&submission->file, submission->path, &submission->weights, error)))
        return false;
    const struct batch_file *file =
        submission->instance ? &submission->instance->file : &submission->file;
    return (job_prepare(&submission->job, file, submission->entry, submission->assignments,
                        submission->assignment_count, error) &&
            (!submission->save || can_save(submission, error)) &&
            spares_files(submission, file, error)) ||
           fail_at(error, "%s", label_of(submission));
}

static bool attach(struct submission *submission, struct error *error) {
    progress_start(submission->socket);
    return session_connect(submission->socket, 0, &submission->session, error) &&
           (submission->instance = attach_by_name(submission->session, submission->name, error));
}

static bool load(struct submission *submission, struct error *error) {
    if (!session_connect(submission->socket, 0, &submission->session, error)) return false;
    struct load_extras extras = {.on_progress = progress_start(submission->socket)};
    submission->instance =
        instance_load(submission->session, &submission->file, &submission->weights, extras, error);
    return submission->instance || fail_at(error, "%s", label_of(submission));
}

static bool seed(struct submission *submission, struct error *error) {
    return !submission->seeded ||
           succeeded(uopd_model_seed(submission->model, (uint32_t)submission->seed), error);
}

static bool make_model(struct submission *submission, struct error *error) {
    submission->instance->holders++;
    if (!model_of(submission->instance, &submission->job.inputs.fit, &submission->model, error))
        return false;
    const char *warning = submission->model->info.warning;
    if (warning) log_warning("%s: %s", label_of(submission), warning);
    return seed(submission, error);
}

/* ---- Running ---- */

static void print_json_outputs(const struct submission *submission, const void *const *outputs) {
    const struct uopd_model_info *info = &submission->model->info;
    const char *separator = "";
    fputs("\"outputs\": {", stdout);
    for (uint32_t i = 0; i < info->output_count; i++) {
        if (submission->job.outputs[i].destination) continue;
        fputs(separator, stdout);
        values_print_json(stdout, &info->outputs[i], outputs[i]);
        separator = ", ";
    }
    puts("}}");
}

static int print_round(void *context, const void *const *outputs) {
    struct submission *submission = context;
    const struct job *job = &submission->job;
    for (uint32_t i = 0; i < job->output_count; i++)
        if (job->outputs[i].destination && job->targets[i] != outputs[i])
            memcpy(job->targets[i], outputs[i], job->outputs[i].array.size);
    printf("{\"round\": %lu, ", submission->round++);
    print_json_outputs(submission, outputs);
    return fflush(stdout);
}

static bool run_once(struct submission *submission, struct error *error) {
    const struct job *job = &submission->job;
    return succeeded(uopd_model_run(submission->model, job->sources, job->targets), error);
}

static bool run_each(struct submission *submission, struct error *error) {
    struct job *job = &submission->job;
    for (uint64_t run = 0; run < job->inputs.runs; run++) {
        job_select(job, run);
        if (!run_once(submission, error)) return fail_at(error, "row %lu", run);
        if (print_round(submission, (const void *const *)job->targets) != 0)
            return fail(error, UOPD_INVALID, "cannot write to standard output: %m");
    }
    return true;
}

static int compare_times(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static bool run_repeatedly(struct submission *submission, struct error *error) {
    uint64_t count = MAX(submission->repeat, 1), *times = calloc(count, sizeof *times);
    bool ok = times || fail_memory(error);
    for (uint64_t i = 0; ok && i < count; i++) {
        uint64_t start = clock_ns();
        ok = run_once(submission, error);
        times[i] = clock_ns() - start;
        submission->round += ok;
    }
    if (ok) {
        qsort(times, count, sizeof *times, compare_times);
        uint64_t median = times[count / 2], slow = times[count * 99 / 100];
        submission->median = (double)median / 1e3;
        submission->slow = (double)slow / 1e3;
    }
    free(times);
    return ok;
}

static void print_results(const struct submission *submission) {
    const struct job *job = &submission->job;
    if (submission->as_json) {
        fputc('{', stdout);
        if (submission->repeat)
            printf("\"runs\": %lu, \"median_us\": %.2f, \"p99_us\": %.2f, ", submission->repeat,
                   submission->median, submission->slow);
        print_json_outputs(submission, (const void *const *)job->targets);
        return;
    }
    FILE *stream = submission->array_on_stdout ? stderr : stdout;
    for (uint32_t i = 0; i < job->output_count; i++) {
        const struct job_output *output = &job->outputs[i];
        if (output->destination) continue;
        fprintf(stream, "%s: %s\n", text_shown(output->array.name).text,
                port_describe(&output->array).text);
        values_print(stream, &output->array, output->data);
        fputc('\n', stream);
    }
    if (submission->repeat)
        fprintf(stream, "%lu runs: median %.1f us, 99th percentile %.1f us\n", submission->repeat,
                submission->median, submission->slow);
}

static int skip_round(void *context, const void *const *outputs) {
    (void)context, (void)outputs;
    return 0;
}

/* A run that fails may leave half of its changes. Those before it give the same state again. */
static bool redo_good_runs(struct submission *submission, struct error *error) {
    struct job *job = &submission->job;
    log_warning("running the first %lu again, to save the state that they left", submission->round);
    bool ok = instance_reset(submission->instance, true, error) && seed(submission, error);
    job->loop.rounds = submission->round;
    if (submission->rounds)
        return ok && succeeded(uopd_model_loop(submission->model, job->sources, &job->loop,
                                               skip_round, NULL),
                               error);
    for (uint64_t run = 0; ok && run < submission->round; run++) {
        job_select(job, job->inputs.runs ? run : 0);
        ok = run_once(submission, error);
    }
    return ok;
}

/* After a failure, --save keeps the work of the runs that ended well. */
static void rescue_state(struct submission *submission, const struct error *failure) {
    struct error error;
    if (!submission->save || !submission->round || failure->status == UOPD_DISCONNECTED) return;
    if ((!submission->instance->tears || redo_good_runs(submission, &error)) &&
        succeeded(uopd_model_save(submission->model, submission->save), &error))
        log_warning("%s has the state after the first %lu runs", submission->save,
                    submission->round);
    else
        log_error("%s", error.text);
}

static bool run(struct submission *submission, struct error *error) {
    struct job *job = &submission->job;
    job->loop.rounds = submission->rounds;
    bool ok = submission->rounds
                  ? succeeded(uopd_model_loop(submission->model, job->sources, &job->loop,
                                              print_round, submission),
                              error)
                  : (job->inputs.runs ? run_each : run_repeatedly)(submission, error);
    if (!ok) return rescue_state(submission, error), fail_at(error, "%s", label_of(submission));
    if ((submission->save &&
         !succeeded(uopd_model_save(submission->model, submission->save), error)) ||
        !job_write_outputs(job, error))
        return false;
    if (!submission->rounds && !job->inputs.runs) print_results(submission);
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           fail(error, UOPD_INVALID, "cannot write to standard output: %m");
}

static int submit(struct submission *submission) {
    struct error error;
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes is to act as a full disk does */
    if (submission->save)
        signal(SIGPIPE, SIG_IGN); /* a reader that leaves must not lose the state */
    if (submission->name && !attach(submission, &error)) return outcome_of(&error);
    if (!prepare(submission, &error)) return outcome_of_file(&error);
    bool ok = (submission->name || load(submission, &error)) && make_model(submission, &error) &&
              run(submission, &error);
    return ok ? EXIT_SUCCESS : outcome_of(&error);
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
    struct submission submission = {.weights.descriptor = -1};
    if (!(submission.assignments = calloc((size_t)argc, sizeof *submission.assignments))) {
        log_error("out of host memory");
        return EXIT_FAILURE;
    }
    int code = parse_and_submit(argc, argv, &submission);
    job_free(&submission.job);
    uopd_model_destroy(submission.model);
    instance_let_go(submission.instance);
    uopd_disconnect(submission.session);
    safetensors_close(&submission.weights);
    batch_file_free(&submission.file);
    free(submission.assignments);
    return code;
}

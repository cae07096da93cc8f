/* Times a saved model's round trip from C, data in and out, and prints one line of JSON.
 *
 * Arrays are zeros, and integers take their least value. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <uopd.h>

static const char usage[] =
    "usage: latency MODEL.json [OPTION]...\n\n"
    "  --seconds S  measure for this long (2)\n"
    "  --warm S     first run unmeasured for this long (1)\n"
    "  --rate N     start N calls a second, and not back to back\n"
    "  --loop       time the rounds of a loop on the device, and not calls\n";

enum { MOST_SAMPLES = 1 << 24 };

struct trial {
    uopd_model *model;
    void **inputs, **outputs;
    double rate;
    double *samples, last, end; /* seconds */
    size_t count;
};

static void check(enum uopd_status status) {
    if (status == UOPD_OK) return;
    fprintf(stderr, "latency: %s\n", uopd_error());
    exit(EXIT_FAILURE);
}

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void sleep_until(double time) {
    struct timespec until = {(time_t)time, (long)((time - (double)(time_t)time) * 1e9)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

static void **make_ports(const struct uopd_port *ports, uint32_t count) {
    void **memory = zeros(count, sizeof *memory);
    for (uint32_t i = 0; i < count; i++) {
        memory[i] = zeros(ports[i].size, 1);
        if (ports[i].is_integer) *(int64_t *)memory[i] = ports[i].least;
    }
    return memory;
}

/* Records the time since the last sample, and returns whether the trial is over. */
static int sample(void *context, const void *const *outputs) {
    (void)outputs;
    struct trial *trial = context;
    double time = now();
    trial->samples[trial->count++] = time - trial->last;
    trial->last = time;
    return time >= trial->end || trial->count == MOST_SAMPLES;
}

/* Returns how many seconds it took. */
static double measure(struct trial *trial, double seconds, int as_loop) {
    const void *const *inputs = (const void *const *)trial->inputs;
    double start = trial->last = now();
    trial->end = start + seconds;
    trial->count = 0;
    if (as_loop) {
        struct uopd_loop_options endless = {.rounds = UINT64_MAX};
        check(uopd_model_loop(trial->model, inputs, &endless, sample, trial));
        return trial->last - start;
    }
    do {
        if (trial->rate > 0) sleep_until(start + (double)trial->count / trial->rate);
        trial->last = now();
        check(uopd_model_run(trial->model, inputs, trial->outputs));
    } while (!sample(trial, NULL));
    return trial->last - start;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static void report(const struct trial *trial, double seconds) {
    const double *samples = trial->samples;
    size_t count = trial->count;
    qsort(trial->samples, count, sizeof *samples, ascending);
    printf("{\"runs\": %zu, \"per_second\": %.1f, \"least_us\": %.2f, \"median_us\": %.2f, "
           "\"p99_us\": %.2f, \"most_us\": %.2f}\n",
           count, (double)count / seconds, samples[0] * 1e6, samples[count / 2] * 1e6,
           samples[count * 99 / 100] * 1e6, samples[count - 1] * 1e6);
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"seconds", required_argument, NULL, 's'},
                                            {"warm", required_argument, NULL, 'w'},
                                            {"rate", required_argument, NULL, 'r'},
                                            {"loop", no_argument, NULL, 'l'},
                                            {0}};
    static struct trial trial;
    double seconds = 2, warm = 1;
    int as_loop = 0, option;
    while ((option = getopt_long(argc, argv, "", options, NULL)) != -1 && option != '?') {
        if (option == 's') seconds = strtod(optarg, NULL);
        if (option == 'w') warm = strtod(optarg, NULL);
        if (option == 'r') trial.rate = strtod(optarg, NULL);
        if (option == 'l') as_loop = 1;
    }
    if (option == '?' || optind != argc - 1 || !(seconds > 0)) {
        fputs(usage, stderr);
        return 2;
    }
    uopd_session *session;
    check(uopd_connect(NULL, &session));
    check(uopd_model_load(session, argv[optind], &trial.model));
    const struct uopd_model_info *info = uopd_model_info(trial.model);
    trial.inputs = make_ports(info->inputs, info->input_count);
    trial.outputs = make_ports(info->outputs, info->output_count);
    trial.samples = zeros(MOST_SAMPLES, sizeof *trial.samples);
    measure(&trial, warm, as_loop);
    report(&trial, measure(&trial, seconds, as_loop));
    uopd_model_destroy(trial.model);
    uopd_disconnect(session);
    return EXIT_SUCCESS;
}

/* `uopd serve`: reads the settings, opens the socket, and hands both to the supervisor. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/limits.h"
#include "daemon/cli/options.h"
#include "daemon/cli/supervisor.h"
#include "protocol/base/bytes.h"

enum { START_SECONDS = 90, LOAD_SECONDS = 3600, GO_ON = -1 };

static const char usage[] =
    "usage: uopd serve [OPTION]...\n\n"
    "Runs the daemon for one device.\n\n"
    "  --device NAME        auto, hip, cuda or cpu ($UOPD_DEVICE); hip:1 is the second card,\n"
    "                       cpu:gpu is the CPU posing as a GPU, and cpu:sm_90 as that card\n"
    "  --socket PATH        listen here ($UOPD_SOCKET), not where this user's clients look\n"
    "  --group NAME         let this group connect, besides this user\n"
    "  --tier NAME          auto, interpret or compile ($UOPD_TIER)\n"
    "  --workgroups N       use at most N workgroups\n"
    "  --without LIST       turn these techniques off, to measure them; commas between\n"
    "  --models FOLDER      load each NAME.json in it as NAME, for all users\n"
    "  --idle-exit SECONDS  exit after this long with no client and no model\n"
    "  --detach             go into the background once ready\n"
    "  --limit NAME=VALUE   set one of the limits below\n"
    "  --limits-file FILE   read them from JSON: {\"default\": {...}, \"users\": {NAME: {...}}}\n\n"
    "Limits on each user, with their defaults (0 is no limit):\n\n";

static const struct option options[] = {
    {"device", required_argument, NULL, 'd'},
    {"socket", required_argument, NULL, 's'},
    {"group", required_argument, NULL, 'g'},
    {"tier", required_argument, NULL, 't'},
    {"workgroups", required_argument, NULL, 'w'},
    {"without", required_argument, NULL, 'x'},
    {"idle-exit", required_argument, NULL, 'i'},
    {"models", required_argument, NULL, 'm'},
    {"detach", no_argument, NULL, 'b'},
    {"limit", required_argument, NULL, 'l'},
    {"limits-file", required_argument, NULL, 'f'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

/* The command line, as text. */
struct flags {
    const char *device, *socket, *group, *tier, *workgroups, *without, *idle_exit, *limits_file;
    const char *models;
    const char **limits; /* ends with NULL */
    bool detach;
};

static const char *environment_or(const char *variable, const char *fallback) {
    const char *value = getenv(variable);
    return value && *value ? value : fallback;
}

/* Returns an exit code, or GO_ON. */
static int read_flags(int argc, char **argv, struct flags *flags) {
    for (const char **next_limit = flags->limits;;) {
        switch (options_next(argc, argv, options, 0)) {
        case 'd': flags->device = optarg; break;
        case 's': flags->socket = optarg; break;
        case 'g': flags->group = optarg; break;
        case 't': flags->tier = optarg; break;
        case 'w': flags->workgroups = optarg; break;
        case 'x': flags->without = optarg; break;
        case 'i': flags->idle_exit = optarg; break;
        case 'm': flags->models = optarg; break;
        case 'b': flags->detach = true; break;
        case 'l': *next_limit++ = optarg; break;
        case 'f': flags->limits_file = optarg; break;
        case 'h':
            fputs(usage, stdout);
            limits_describe(stdout);
            return EXIT_SUCCESS;
        case -1: return GO_ON;
        default: return EXIT_USAGE;
        }
    }
}

static bool parse_tier(const char *text, enum tier_policy *tier, struct error *error) {
    static const char *const names[] = {
        [TIER_AUTO] = "auto", [TIER_INTERPRET] = "interpret", [TIER_COMPILE] = "compile"};
    for (*tier = 0; *tier < COUNT_OF(names); ++*tier)
        if (strcmp(text, names[*tier]) == 0) return true;
    return fail(error, UOPD_INVALID, "there is no tier \"%s\"; choose auto, interpret or compile",
                text);
}

static bool parse_count(const char *flag, const char *text, uint64_t *count, struct error *error) {
    if (text && !parse_number(text, false, count, error)) return fail_at(error, "%s", flag);
    return *count <= UINT32_MAX || fail(error, UOPD_INVALID, "%s: %s is too large", flag, text);
}

static bool make_settings(const struct flags *flags, struct settings *settings,
                          struct error *error) {
    *settings = (struct settings){.device = flags->device, .without = flags->without};
    return parse_tier(flags->tier, &settings->tier, error) &&
           parse_count("--workgroups", flags->workgroups, &settings->workgroups, error) &&
           parse_count("--idle-exit", flags->idle_exit, &settings->idle_seconds, error) &&
           limits_load(settings, flags->limits_file, flags->limits, error);
}

/* Forks. The parent returns an exit code once the daemon is ready or gone. The child returns GO_ON,
 * with the descriptor to write to when ready. */
static int detach(int seconds, int *ready) {
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0) {
        log_error("cannot go into the background: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        setsid();
        unsetenv("NOTIFY_SOCKET"); /* it belongs to whatever service started us */
        *ready = ends[1];
        return GO_ON;
    }
    if (poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, seconds * 1000) == 0) {
        log_error("the device did not open in %d seconds; try `uopd doctor`", seconds);
        kill(child, SIGKILL);
    }
    char byte;
    return read(ends[0], &byte, 1) == 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Each session takes a descriptor, and the usual soft limit is only 1,024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static int serve(const struct flags *flags, const struct settings *settings) {
    int ready = -1, seconds = flags->models ? LOAD_SECONDS : START_SECONDS;
    int code = flags->detach ? detach(seconds, &ready) : GO_ON;
    if (code != GO_ON) return code;
    raise_descriptor_limit();
    struct listener listener;
    struct error error;
    if (!listener_open(&listener, flags->socket, flags->group, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILURE;
    }
    log_info("listening on %s", listener.address.sun_path);
    return supervise(settings, &listener, flags->models, ready);
}

int command_serve(int argc, char **argv) {
    struct flags flags = {
        .device = environment_or("UOPD_DEVICE", "auto"),
        .tier = environment_or("UOPD_TIER", "auto"),
        .limits = calloc((size_t)argc, sizeof *flags.limits),
    };
    if (!flags.limits) {
        log_error("out of host memory");
        return EXIT_FAILURE;
    }
    struct settings settings = {0};
    struct error error;
    int code = read_flags(argc, argv, &flags);
    if (code == GO_ON && !make_settings(&flags, &settings, &error)) {
        log_error("%s", error.text);
        code = EXIT_USAGE;
    }
    if (code == GO_ON) code = serve(&flags, &settings);
    free((void *)settings.users);
    free(flags.limits);
    return code;
}

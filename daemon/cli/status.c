/* `uopd status` and `uopd models`: ask a running daemon about itself. They never start one. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/report.h"
#include "protocol/client/client.h"
#include "protocol/client/dial.h"

enum { PATIENCE_SECONDS = 2 };

static const char status_usage[] = "usage: uopd status [OPTION]...\n\n"
                                   "Shows a running daemon's device, counters and clients.\n\n"
                                   "  --socket PATH  ask this daemon ($UOPD_SOCKET)\n"
                                   "  --json         print one line of JSON\n"
                                   "  --prometheus   print metrics in Prometheus's text format\n"
                                   "  --watch        print again every second\n";

static const char models_usage[] =
    "usage: uopd models [OPTION]...\n\n"
    "Lists the resident models that you may attach to, and old versions\n"
    "that clients still hold.\n\n"
    "  --socket PATH  ask this daemon ($UOPD_SOCKET)\n"
    "  --json         print one line of JSON\n"
    "  --watch        print again every second\n";

static const struct option options[] = {
    {"prometheus", no_argument, NULL, 'p'}, {"socket", required_argument, NULL, 's'},
    {"json", no_argument, NULL, 'j'},       {"watch", no_argument, NULL, 'w'},
    {"help", no_argument, NULL, 'h'},       {0},
};
static const struct option *const models_options = options + 1;

struct question {
    bool only_models, watch;
    enum { FOR_PEOPLE, AS_JSON, AS_METRICS } form;
    struct sockaddr_un address;
};

static void on_long_wait(int number) {
    static const char text[] = "uopd: waiting for the daemon, which does not answer: it may be "
                               "opening its device, or be stopped\n";
    if (write(STDERR_FILENO, text, sizeof text - 1) < 0) _exit(number);
}

/* Connects anew each time, so that a watch goes on after the server is replaced. */
static json_t *fetch_status(const char *socket) {
    uopd_session *session = NULL;
    char *text = NULL;
    json_t *status = NULL;
    json_error_t problem;
    struct error error;
    signal(SIGALRM, on_long_wait);
    alarm(PATIENCE_SECONDS);
    bool ok = session_connect(socket, FRAME_ONLOOKER, &session, &error) &&
              succeeded(uopd_status_json(session, &text), &error);
    alarm(0);
    if (!ok)
        log_error("%s", error.text);
    else if (!(status = json_loads(text, 0, &problem)))
        log_error("the daemon's status is not JSON: %s", problem.text);
    free(text);
    uopd_disconnect(session);
    return status;
}

static void print_answer(const struct question *question, const json_t *status) {
    if (question->form == AS_JSON)
        json_dumpf(question->only_models ? json_object_get(status, "models") : status, stdout,
                   JSON_REAL_PRECISION(12));
    else if (question->form == AS_METRICS)
        report_metrics(status);
    else if (question->only_models)
        report_models(status);
    else
        report_status(status, question->address.sun_path);
}

static int show(const struct question *question) {
    for (;; sleep(1)) {
        json_t *status = fetch_status(question->address.sun_path);
        if (!status) return EXIT_FAILURE;
        bool redraw = question->watch && question->form == FOR_PEOPLE && isatty(STDOUT_FILENO);
        if (redraw) fputs("\033[H\033[2J", stdout);
        print_answer(question, status);
        json_decref(status);
        if (question->form == AS_JSON || (question->watch && !redraw)) putchar('\n');
        if (fflush(stdout) != 0) return EXIT_FAILURE;
        if (!question->watch) return EXIT_SUCCESS;
    }
}

static int ask(int argc, char **argv, bool only_models) {
    const char *socket = NULL;
    struct question question = {.only_models = only_models};
    for (int option;
         (option = options_next(argc, argv, only_models ? models_options : options, 0)) != -1;) {
        switch (option) {
        case 's': socket = optarg; break;
        case 'j': question.form = AS_JSON; break;
        case 'p': question.form = AS_METRICS; break;
        case 'w': question.watch = true; break;
        case 'h': fputs(only_models ? models_usage : status_usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    struct error error;
    if (dial_find(socket, &question.address, &error)) return show(&question);
    log_error("%s", error.text);
    return EXIT_FAILURE;
}

int command_status(int argc, char **argv) {
    return ask(argc, argv, false);
}

int command_models(int argc, char **argv) {
    return ask(argc, argv, true);
}

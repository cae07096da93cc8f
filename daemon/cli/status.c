/* `uopd status`: asks a running daemon about itself. It never starts one. */
#include <jansson.h>
#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/log.h"
#include "protocol/base/bytes.h"
#include "protocol/client/dial.h"

static const char usage[] = "usage: uopd status [OPTION]...\n\n"
                            "Shows a running daemon's device, counters and clients.\n\n"
                            "  --socket PATH  ask this daemon ($UOPD_SOCKET)\n"
                            "  --json         print one line of JSON\n"
                            "  --watch        print again every second\n";

static const struct option options[] = {
    {"socket", required_argument, NULL, 's'},
    {"json", no_argument, NULL, 'j'},
    {"watch", no_argument, NULL, 'w'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

struct word {
    char text[48];
};

static double number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static const char *string(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "?";
}

static struct word format_size(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < COUNT_OF(units); unit++) bytes /= 1024;
    struct word word;
    snprintf(word.text, sizeof word.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return word;
}

static struct word format_user(uid_t user) {
    const struct passwd *account = getpwuid(user);
    struct word word;
    if (account)
        snprintf(word.text, sizeof word.text, "%s", account->pw_name);
    else
        snprintf(word.text, sizeof word.text, "%u", user);
    return word;
}

static void print_sessions(const json_t *sessions) {
    if (json_array_size(sessions))
        printf("\n%8s  %-12s %10s %9s %13s\n", "PID", "USER", "MEMORY", "PROGRAMS", "DEVICE TIME");
    size_t index;
    const json_t *session;
    json_array_foreach (sessions, index, session)
        printf("%8.0f  %-12s %10s %9.0f %11.3f s\n", number(session, "pid"),
               format_user((uid_t)number(session, "user")).text,
               format_size(number(session, "bytes_in_use")).text, number(session, "programs"),
               number(session, "device_seconds"));
}

static void print_report(const json_t *status, const char *socket) {
    const json_t *items = json_object_get(status, "items");
    long uptime = (long)number(status, "uptime_seconds");
    printf("device    %s (%s, %s)\n", string(status, "device"), string(status, "driver"),
           string(status, "architecture"));
    printf("daemon    pid %.0f on %s, up %ld:%02ld:%02ld\n", number(status, "pid"), socket,
           uptime / 3600, uptime / 60 % 60, uptime % 60);
    printf("worker    %s, %.0f workgroups, %.0f launches\n",
           json_is_true(json_object_get(status, "parked")) ? "parked" : "running",
           number(status, "workgroups"), number(status, "launches"));
    printf("items     %.0f interpreted, %.0f compiled, %.0f native\n", number(items, "interpreted"),
           number(items, "compiled"), number(items, "native"));
    printf("compiles  %.0f done, %.0f pending\n", number(status, "compiles"),
           number(status, "compiling"));
    printf("clients   %.0f, using %s\n", number(status, "clients"),
           format_size(number(status, "bytes_in_use")).text);
    print_sessions(json_object_get(status, "sessions"));
}

/* Connects anew each time, so that a watch goes on after the server is replaced. */
static json_t *fetch_status(const char *socket) {
    uopd_session *session = NULL;
    char *text = NULL;
    json_t *status = NULL;
    json_error_t problem;
    if (uopd_connect(socket, &session) != UOPD_OK || uopd_status_json(session, &text) != UOPD_OK) {
        log_error("%s", uopd_error());
    } else {
        status = json_loads(text, 0, &problem);
        if (!status) log_error("the daemon's status is not JSON: %s", problem.text);
    }
    free(text);
    if (session) uopd_disconnect(session);
    return status;
}

static int show(const char *socket, bool as_json, bool watch) {
    for (;; sleep(1)) {
        json_t *status = fetch_status(socket);
        if (!status) return EXIT_FAILURE;
        bool redraw = watch && !as_json && isatty(STDOUT_FILENO);
        if (redraw) fputs("\033[H\033[2J", stdout);
        if (as_json)
            json_dumpf(status, stdout, JSON_REAL_PRECISION(12));
        else
            print_report(status, socket);
        json_decref(status);
        if (as_json || (watch && !redraw)) putchar('\n');
        if (fflush(stdout) != 0) return EXIT_FAILURE;
        if (!watch) return EXIT_SUCCESS;
    }
}

int command_status(int argc, char **argv) {
    const char *socket = NULL;
    bool as_json = false, watch = false;
    for (int option; (option = options_next(argc, argv, options, 0)) != -1;) {
        switch (option) {
        case 's': socket = optarg; break;
        case 'j': as_json = true; break;
        case 'w': watch = true; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    struct sockaddr_un address;
    struct error error;
    if (dial_find(socket, &address, &error)) return show(address.sun_path, as_json, watch);
    log_error("%s", error.text);
    return EXIT_FAILURE;
}

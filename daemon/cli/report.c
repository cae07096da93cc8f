#include "daemon/cli/report.h"

#include <pwd.h>
#include <string.h>

#include "protocol/base/bytes.h"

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

static struct word format_pages(const json_t *model) {
    struct word word = {"-"};
    if (number(model, "pages") > 0)
        snprintf(word.text, sizeof word.text, "%.0f/%.0f", number(model, "pages_in_use"),
                 number(model, "pages"));
    return word;
}

static void print_models(const json_t *models, const char *note_if_old) {
    size_t index;
    const json_t *model;
    json_array_foreach (models, index, model)
        printf("%-24s %-12s %6s %7.0f %10s %7.0f %12.0f %10.1f %15s%s\n", string(model, "name"),
               format_user((uid_t)number(model, "user")).text,
               json_is_true(json_object_get(model, "shared")) ? "yes" : "no",
               number(model, "entries"), format_size(number(model, "bytes")).text,
               number(model, "clients"), number(model, "runs"), number(model, "rows_a_run"),
               format_pages(model).text,
               json_is_true(json_object_get(model, "old")) ? note_if_old : "");
}

void report_models(const json_t *status) {
    printf("%-24s %-12s %6s %7s %10s %7s %12s %10s %15s\n", "NAME", "USER", "SHARED", "ENTRIES",
           "MEMORY", "CLIENTS", "RUNS", "ROWS A RUN", "PAGES");
    print_models(json_object_get(status, "models"), "  an old version, still held");
    print_models(json_object_get(status, "unloaded_models"), "  unloaded, still held");
}

void report_status(const json_t *status, const char *socket) {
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
    if (json_is_string(json_object_get(status, "compiler_trouble")))
        printf("trouble   programs are interpreted, since they do not compile: %s\n",
               string(status, "compiler_trouble"));
    printf("clients   %.0f, using %s\n", number(status, "clients"),
           format_size(number(status, "bytes_in_use")).text);
    print_sessions(json_object_get(status, "sessions"));
    if (!json_array_size(json_object_get(status, "models")) &&
        !json_array_size(json_object_get(status, "unloaded_models")))
        return;
    putchar('\n');
    report_models(status);
}

/* ---- Prometheus's text format. No label needs escapes: a model's name has none to make. ---- */

struct metric {
    const char *key, *name, *help;
};

static void introduce(const struct metric *metric) {
    printf("# HELP uopd_%s %s\n# TYPE uopd_%s %s\n", metric->name, metric->help, metric->name,
           strstr(metric->name, "_total") ? "counter" : "gauge");
}

/* What a client puts before a model's name: nothing for the daemon's user's, and else "USER/". */
static struct word prefix_of(const json_t *model, const json_t *status) {
    struct word word = {""};
    if (number(model, "user") != number(status, "user"))
        snprintf(word.text, sizeof word.text, "%.0f/", number(model, "user"));
    return word;
}

void report_metrics(const json_t *status) {
    static const struct metric of_daemon[] = {
        {"uptime_seconds", "uptime_seconds", "Time since the server started."},
        {"workgroups", "workgroups", "Workgroups of the worker."},
        {"clients", "clients", "Sessions that are open."},
        {"bytes_in_use", "memory_used_bytes", "Device memory that sessions and models hold."},
        {"bytes_reserved", "memory_reserved_bytes", "Device memory taken from the driver."},
        {"launches", "launches_total", "Launches of the worker."},
        {"compiles", "compiles_total", "Programs compiled."},
        {"compiling", "compiles_pending", "Programs that wait for the compiler."},
        {"calls_run_together", "calls_run_together_total", "Calls that shared a run with others."},
    };
    static const struct metric of_model[] = {
        {"bytes", "model_bytes", "Device memory that a resident model's weights and pool take."},
        {"clients", "model_clients", "Clients that are attached to it."},
        {"runs", "model_runs_total", "Calls of it."},
        {"device_runs", "model_device_runs_total", "Runs that did those calls, some together."},
        {"rows_a_run", "model_rows_a_run", "Calls that a run has done, on average."},
        {"slots", "model_slots", "Clients whose state its pool has room for."},
        {"slots_in_use", "model_slots_in_use", "Clients that have state in its pool."},
        {"pages", "model_pages", "Pages in its pool."},
        {"pages_in_use", "model_pages_in_use", "Those that clients have."},
    };
    static const struct metric items = {"items", "items_total", "Work items run, by tier."};
    for (const struct metric *metric = of_daemon; metric < of_daemon + COUNT_OF(of_daemon);
         metric++) {
        introduce(metric);
        printf("uopd_%s %.15g\n", metric->name, number(status, metric->key));
    }
    size_t index;
    const char *tier;
    json_t *value;
    introduce(&items);
    json_object_foreach (json_object_get(status, items.key), tier, value)
        printf("uopd_%s{tier=\"%s\"} %.15g\n", items.name, tier, json_number_value(value));
    for (const struct metric *metric = of_model; metric < of_model + COUNT_OF(of_model); metric++) {
        introduce(metric);
        json_array_foreach (json_object_get(status, "models"), index, value)
            if (!json_is_true(json_object_get(value, "old")))
                printf("uopd_%s{model=\"%s%s\"} %.15g\n", metric->name,
                       prefix_of(value, status).text, string(value, "name"),
                       number(value, metric->key));
    }
}

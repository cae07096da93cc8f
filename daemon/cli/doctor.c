/* `uopd doctor`: runs the checks of doctor.h, and prints a page fit for a bug report. */
#include "daemon/cli/doctor.h"

#include <errno.h>
#include <ftw.h>
#include <gnu/libc-version.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/release.h"
#include "device/compile/io.h"
#include "protocol/base/clock.h"
#include "protocol/wire/wire.h"

enum { MAX_PATIENCE = 1000, DYING_MILLISECONDS = 5000 };

static const char usage[] =
    "usage: uopd doctor [OPTION]... [CHECK]\n\n"
    "Tries the driver, the compiler and each assumption that the worker rests on, each under a\n"
    "time limit. It needs no daemon, and exits with 1 if a check fails.\n\n"
    "  --device NAME  as for `uopd serve` ($UOPD_DEVICE)\n"
    "  --patience N   multiply the time limits by N\n\n"
    "CHECK is the only one to run:\n";

static const struct option options[] = {
    {"device", required_argument, NULL, 'd'},
    {"patience", required_argument, NULL, 'p'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

#define CHECK_ROW(name, ...) {#name, check_##name, __VA_ARGS__},
static const struct check {
    const char *name;
    bool (*run)(struct examination *examination);
    uint64_t seconds;
    bool essential;
    const char *advice;
} checks[] = {CHECKS(CHECK_ROW)};

static void print_machine(const char *device) {
    static const char *const prefixes[] = {"UOPD_", "HIP_", "HSA_", "ROCM_", "ROCR_", "CUDA_"};
    struct utsname system = {0};
    uname(&system);
    printf("uopd %s (protocol %d), --device %s\n%s %s %s, glibc %s, %ld cores\n", UOPD_RELEASE,
           WIRE_VERSION, device, system.sysname, system.release, system.machine,
           gnu_get_libc_version(), sysconf(_SC_NPROCESSORS_ONLN));
    for (char **variable = environ; *variable; variable++)
        for (size_t i = 0; i < COUNT_OF(prefixes); i++)
            if (strncmp(*variable, prefixes[i], strlen(prefixes[i])) == 0) puts(*variable);
    putchar('\n');
}

static _Noreturn void become_check(const struct check *check, struct examination *examination,
                                   int socket) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!check->run(examination) && examination->said.status == UOPD_OK)
        examination->said.status = UOPD_DEVICE;
    _exit(!write_fully(socket, &examination->said, sizeof examination->said) ||
          !write_message(socket, examination->notes.data, examination->notes.size));
}

/* Returns its status. One that is stuck in the kernel's driver is left behind. */
static int end_check(pid_t child) {
    int status = 0;
    kill(child, SIGKILL);
    for (int i = 0; i < DYING_MILLISECONDS && !waitpid(child, &status, WNOHANG); i++) usleep(1000);
    return status;
}

static bool run_check(const struct check *check, struct examination *examination) {
    struct error *said = &examination->said;
    uint64_t seconds = check->seconds * examination->patience;
    int ends[2];
    fflush(stdout);
    pid_t child = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork() : -1;
    if (child < 0) return fail(said, UOPD_DEVICE, "cannot start it: %s", strerror(errno));
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) become_check(check, examination, ends[1]);
    uint64_t deadline = clock_ns() + seconds * SECOND;
    bool answered = read_fully(ends[0], said, sizeof *said, deadline) &&
                    read_message(ends[0], &examination->notes, deadline);
    bool late = errno == ETIMEDOUT;
    close(ends[0]);
    int status = end_check(child);
    if (answered) return said->status == UOPD_OK;
    if (late) return fail(said, UOPD_LIMIT, "it did not finish in %lu s", seconds);
    return fail(said, UOPD_DEVICE, "it crashed: %s",
                WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "the process exited");
}

static void print_notes(struct bytes *notes) {
    for (char *line, *rest = notes->data; (line = strsep(&rest, "\n")) && *line;)
        printf("%20s %s\n", "", line);
    bytes_free(notes);
}

/* Returns how many failed. */
static unsigned run_checks(const struct check *first, const struct check *end,
                           struct examination *examination) {
    unsigned failures = 0;
    const struct check *obstacle = NULL;
    for (const struct check *check = first; check < end; check++) {
        if (obstacle) {
            printf("skipped %-12s it rests on \"%s\"\n", check->name, obstacle->name);
            continue;
        }
        bool ok = run_check(check, examination);
        printf("%-7s %-12s %s\n", ok ? "ok" : "FAILED", check->name, examination->said.text);
        print_notes(&examination->notes);
        if (ok) continue;
        printf("%20s what to do: %s\n", "", check->advice);
        failures++;
        if (check->essential) obstacle = check;
    }
    return failures;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int examine(const struct check *first, const struct check *end,
                   struct examination examination) {
    char folder[] = "/tmp/uopd-doctor-XXXXXX";
    if (!(examination.folder = mkdtemp(folder))) {
        log_error("cannot make a folder in /tmp: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    signal(SIGCHLD, SIG_DFL); /* were it ignored, a crash's cause would be lost */
    print_machine(examination.device);
    unsigned failures = run_checks(first, end, &examination);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    if (failures)
        printf("\n%u of the checks failed.\n", failures);
    else
        puts("\nAll is well.");
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool parse_patience(const char *text, uint64_t *patience) {
    if (parse_number(text, false, patience, &(struct error){0}) && *patience - 1 < MAX_PATIENCE)
        return true;
    log_error("--patience: \"%s\" is not a number from 1 to %d", text, MAX_PATIENCE);
    return false;
}

int command_doctor(int argc, char **argv) {
    const char *device = getenv("UOPD_DEVICE");
    struct examination examination = {.device = device && *device ? device : "auto", .patience = 1};
    const struct check *end = checks + COUNT_OF(checks);
    for (int option; (option = options_next(argc, argv, options, 1)) != -1;) {
        if (option == 'd') {
            examination.device = optarg;
        } else if (option == 'h') {
            fputs(usage, stdout);
            for (const struct check *check = checks; check < end; check++)
                printf("  %s\n", check->name);
            return EXIT_SUCCESS;
        } else if (option != 'p' || !parse_patience(optarg, &examination.patience)) {
            return EXIT_USAGE;
        }
    }
    if (optind == argc) return examine(checks, end, examination);
    for (const struct check *check = checks; check < end; check++)
        if (strcmp(check->name, argv[optind]) == 0) return examine(check, check + 1, examination);
    log_error("there is no check \"%s\"; `uopd doctor --help` lists them", argv[optind]);
    return EXIT_USAGE;
}

#include "protocol/client/dial.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "protocol/base/bytes.h"

enum { LOCK_RETRY_MILLISECONDS = 2, LOCK_SECONDS = 120 };

static const char default_idle_seconds[] = "300";

/* ---- Starting a daemon ---- */

/* Writes the path of the shared library or the executable that holds this code. */
static bool find_self(char path[PATH_MAX]) {
    Dl_info symbol;
    struct link_map *object;
    bool in_library = dladdr1(default_idle_seconds, &symbol, (void **)&object, RTLD_DL_LINKMAP) &&
                      *object->l_name;
    return realpath(in_library ? object->l_name : "/proc/self/exe", path) != NULL;
}

static bool is_program(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

/* Returns an absolute path, since the daemon starts in "/", or else a name to look up on $PATH. */
static const char *find_binary(char path[PATH_MAX]) {
    const char *named = getenv("UOPD_BINARY");
    if (named && *named) return strchr(named, '/') && realpath(named, path) ? path : named;

    static const char *const places[] = {"uopd", "../bin/uopd"};
    char self[PATH_MAX];
    const char *directory = find_self(self) ? dirname(self) : NULL;
    for (size_t i = 0; directory && i < sizeof places / sizeof *places; i++)
        if (snprintf(path, PATH_MAX, "%s/%s", directory, places[i]) < PATH_MAX && is_program(path))
            return path;
    return "uopd";
}

/* The variables that say where the user's devices, drivers, compilers and cache are. */
static const char *const inherited[] = {
    "UOPD_*",          "CUDA*",      "NV*",          "HIP*",        "ROC*",  "HSA_*",
    "AMD_*",           "GPU_*",      "HOME",         "XDG_*",       "NIX_*", "*SAN_OPTIONS",
    "LD_LIBRARY_PATH", "PYTHONPATH", "CONDA_PREFIX", "VIRTUAL_ENV",
};

static bool is_inherited(const char *assignment) {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(assignment, "="), assignment);
    for (size_t i = 0; i < COUNT_OF(inherited); i++)
        if (fnmatch(inherited[i], name, 0) == 0) return true;
    return false;
}

/* Fills `pointers` as `environ` is. The system's folders follow those of the starter's PATH, which
 * may be bare, or lie in an environment that is about to be deleted. */
static bool make_environment(struct bytes *path, struct bytes *pointers) {
    const char *own = getenv("PATH");
    bytes_print(path, "PATH=%s%s/usr/local/bin:/usr/bin:/bin", own ? own : "", own ? ":" : "");
    bytes_append(pointers, &path->data, sizeof path->data);
    for (char **assignment = environ; assignment && *assignment; assignment++)
        if (is_inherited(*assignment)) bytes_append(pointers, assignment, sizeof *assignment);
    bytes_append(pointers, &(char *){NULL}, sizeof(char *));
    return !path->failed && !pointers->failed;
}

/* The daemon outlives its starter, so it takes nothing of it: no pipe that it would hold open, no
 * terminal whose Ctrl-C would reach it, no working or temporary folder, no signal state, and no
 * secret in a variable. Returns an errno. */
static int spawn_apart(char *const arguments[], const char *log, pid_t *child) {
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    int log_flags = O_WRONLY | O_CREAT | O_TRUNC | O_APPEND;
    bool prepared = !posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0) &&
                    !posix_spawn_file_actions_addopen(&files, 1, log, log_flags, 0600) &&
                    !posix_spawn_file_actions_adddup2(&files, 1, 2) &&
                    !posix_spawn_file_actions_addclosefrom_np(&files, 3) &&
                    !posix_spawn_file_actions_addchdir_np(&files, "/");
    int cause = ENOMEM;
    struct bytes path = {0}, environment = {0};
    if (prepared && make_environment(&path, &environment))
        cause = posix_spawnp(child, *arguments, &files, &attributes, arguments,
                             (char **)environment.data);
    bytes_free(&path);
    bytes_free(&environment);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

/* Fails with the first error in the daemon's log, or else with the log's last line. */
static bool fail_from_log(const char *log, struct error *error) {
    static const char mark[] = "uopd: error: ";
    char line[sizeof error->text] = "it gave no reason";
    const char *reason = line;
    FILE *file = fopen(log, "re");
    while (file && reason == line && fgets(line, sizeof line, file))
        if (strncmp(line, mark, strlen(mark)) == 0) reason += strlen(mark);
    if (file) fclose(file);
    return fail(error, UOPD_DISCONNECTED, "the daemon did not start: %.*s (its log is %s)",
                (int)strcspn(reason, "\n"), reason, log);
}

static bool start_daemon(struct sockaddr_un *address, int *descriptor, struct error *error) {
    char path[PATH_MAX];
    const char *binary = find_binary(path), *idle = getenv("UOPD_IDLE_EXIT");
    if (!idle || !*idle) idle = default_idle_seconds;
    char *arguments[] = {(char *)binary,    "serve",       "--detach",   "--socket",
                         address->sun_path, "--idle-exit", (char *)idle, NULL};
    struct companion log = address_companion(address, ".log");
    pid_t child;
    int cause = spawn_apart(arguments, log.path, &child);
    if (cause)
        return fail(error, UOPD_DISCONNECTED,
                    "no daemon is running, and %s cannot be started: %s; install uopd or set "
                    "UOPD_BINARY",
                    binary, strerror(cause));

    /* It exits once the daemon is ready or gone. Our host may take its status, so we need none. */
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    *descriptor = address_connect(address);
    return *descriptor >= 0 || fail_from_log(log.path, error);
}

/* ---- Finding a daemon ---- */

/* A default socket is ours, root's, or that of the account to which root gave its directory. */
static bool is_trusted(int descriptor, struct sockaddr_un address) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    struct stat directory;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return false;
    return peer.uid == geteuid() || peer.uid == 0 ||
           (stat(dirname(address.sun_path), &directory) == 0 && peer.uid == directory.st_uid);
}

/* Tries the user's `address`, then the system's, and leaves in `address` the one that answered. */
static int connect_default(struct sockaddr_un *address) {
    struct sockaddr_un candidates[2] = {*address};
    address_of_system(&candidates[1]);
    for (size_t i = 0; i < 2; i++) {
        int descriptor = address_connect(&candidates[i]);
        if (descriptor < 0) continue;
        if (is_trusted(descriptor, candidates[i])) {
            *address = candidates[i];
            return descriptor;
        }
        close(descriptor);
    }
    return -1;
}

static bool connect_given(const struct sockaddr_un *address, int *descriptor, struct error *error) {
    *descriptor = address_connect(address);
    if (*descriptor >= 0) return true;
    const char *path = address->sun_path;
    if (errno == ENOENT || errno == ECONNREFUSED)
        return fail(error, UOPD_DISCONNECTED,
                    "no daemon is listening on %s; start one with `uopd serve --socket %s`", path,
                    path);
    return fail(error, UOPD_DISCONNECTED, "cannot connect to %s: %s%s", path, strerror(errno),
                errno == EACCES ? "; you must be its owner or in its group" : "");
}

/* The wait is bounded because the holder may have been stopped with Ctrl-Z. */
static bool take_lock(int lock, const char *path, struct error *error) {
    for (int waited = 0; waited < LOCK_SECONDS * 1000; waited += LOCK_RETRY_MILLISECONDS) {
        if (flock(lock, LOCK_EX | LOCK_NB) == 0) return true;
        if (errno != EWOULDBLOCK)
            return fail(error, UOPD_DISCONNECTED, "cannot lock %s: %s", path, strerror(errno));
        usleep(LOCK_RETRY_MILLISECONDS * 1000);
    }
    return fail(error, UOPD_DISCONNECTED,
                "another process has held %s for %d seconds; resume it or end it", path,
                LOCK_SECONDS);
}

bool dial(const char *socket, int *descriptor, struct error *error) {
    struct sockaddr_un address;
    if (!address_choose(socket, &address, error)) return false;
    if (address_is_given(socket)) return connect_given(&address, descriptor, error);

    struct companion name = address_companion(&address, DIAL_LOCK_SUFFIX);
    int lock = open(name.path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock < 0)
        return fail(error, UOPD_DISCONNECTED, "cannot open %s: %s", name.path, strerror(errno));
    bool connected = take_lock(lock, name.path, error);
    if (connected) *descriptor = connect_default(&address);
    if (connected && *descriptor < 0) connected = start_daemon(&address, descriptor, error);
    flock(lock, LOCK_UN); /* closing would not be enough if another thread has forked meanwhile */
    close(lock);
    return connected;
}

bool dial_find(const char *socket, struct sockaddr_un *address, struct error *error) {
    if (!address_choose(socket, address, error)) return false;
    if (address_is_given(socket)) return true;
    int descriptor = connect_default(address);
    if (descriptor < 0)
        return fail(error, UOPD_DISCONNECTED,
                    "no daemon is running (none listens on %s); start one with `uopd serve`",
                    address->sun_path);
    close(descriptor);
    return true;
}

#include "tests/daemon/inner_daemon.h"

#include <ftw.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/cli/commands.h"
#include "protocol/base/clock.h"

static struct {
    struct settings settings;
    char folder[32];
    struct sockaddr_un address;
    int listener;
    pthread_t thread;
    sem_t settled; /* it is ready, or has ended */
    bool ready;
    enum server_exit exit;
} inner;

/* The daemon's compiler is its own executable, run as `uopd compile`. */
__attribute__((constructor)) static void be_the_compiler(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "compile") == 0) _exit(command_compile(1, argv + 1));
}

/* Workers call this whenever they wait. Here it sleeps a little, and now and then much longer, so
 * that they overtake each other in ever different ways. */
int sched_yield(void) {
    uint64_t noise = clock_ns() * 0x9e3779b97f4a7c15 >> 32;
    return usleep((useconds_t)(noise % 64 ? noise % 16 : noise % 1000));
}

static void on_ready(const char *device_name) {
    (void)device_name;
    inner.ready = true;
    sem_post(&inner.settled);
}

static void *serve(void *unused) {
    inner.exit = server_run(&inner.settings, inner.listener);
    sem_post(&inner.settled);
    return unused;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

const char *inner_daemon_start(struct settings settings) {
    inner.settings = settings;
    inner.settings.on_ready = on_ready;
    inner.ready = false;
    inner.address.sun_family = AF_UNIX;
    if (!mkdtemp(strcpy(inner.folder, "/tmp/uopd-test-XXXXXX"))) abort();
    setenv("XDG_CACHE_HOME", inner.folder, true);
    signal(SIGPIPE, SIG_IGN);
    snprintf(inner.address.sun_path, sizeof inner.address.sun_path, "%s/socket", inner.folder);
    inner.listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bind(inner.listener, (struct sockaddr *)&inner.address, sizeof inner.address) != 0 ||
        listen(inner.listener, SOMAXCONN) != 0 || sem_init(&inner.settled, 0, 0) != 0 ||
        pthread_create(&inner.thread, NULL, serve, NULL) != 0)
        abort();
    while (sem_wait(&inner.settled) != 0) continue;
    if (inner.ready) return inner.address.sun_path;
    inner_daemon_stop();
    return NULL;
}

bool inner_daemon_stop(void) {
    if (inner.ready) raise(SIGTERM);
    pthread_join(inner.thread, NULL);
    sem_destroy(&inner.settled);
    close(inner.listener);
    nftw(inner.folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return inner.exit == SERVER_DONE;
}

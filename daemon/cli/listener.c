#include "daemon/cli/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/cli/systemd.h"

#define LOCK_SUFFIX ".lock"

static bool fail_system(const struct listener *listener, const char *action, struct error *error) {
    return fail(error, UOPD_INVALID, "cannot %s %s: %s", action, listener->address.sun_path,
                strerror(errno));
}

static bool fail_taken(const struct listener *listener, struct error *error) {
    return fail(error, UOPD_INVALID,
                "a daemon is already listening on %s; stop it, or choose another --socket",
                listener->address.sun_path);
}

static bool take_lock(struct listener *listener, struct error *error) {
    struct companion name = address_companion(&listener->address, LOCK_SUFFIX);
    while (listener->lock < 0) {
        int lock = open(name.path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (lock < 0) return fail_system(listener, "make a lock beside", error);
        struct stat held, named;
        if (flock(lock, LOCK_EX | LOCK_NB) != 0 || fstat(lock, &held) != 0) {
            close(lock);
            return errno == EWOULDBLOCK ? fail_taken(listener, error)
                                        : fail_system(listener, "lock", error);
        }
        /* A daemon that was leaving may have removed the file since we opened it. */
        if (stat(name.path, &named) == 0 && named.st_ino == held.st_ino)
            listener->lock = lock;
        else
            close(lock);
    }
    return true;
}

/* The lock is not proof enough: systemd and ssh listen without it. */
static bool remove_stale_socket(const struct listener *listener, struct error *error) {
    const char *path = listener->address.sun_path;
    struct stat status;
    if (lstat(path, &status) != 0) return true;
    if (!S_ISSOCK(status.st_mode))
        return fail(error, UOPD_INVALID, "%s exists and is not a socket; choose another --socket",
                    path);
    int probe = address_connect(&listener->address);
    if (probe >= 0) {
        close(probe);
        return fail_taken(listener, error);
    }
    return (errno == ECONNREFUSED && unlink(path) == 0) || fail_system(listener, "replace", error);
}

/* Sets `socket` only once its file exists, so that closing never removes another's. */
static bool bind_privately(struct listener *listener, struct error *error) {
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (descriptor < 0) return fail_system(listener, "make", error);
    mode_t mask = umask(0177);
    if (bind(descriptor, (const void *)&listener->address, sizeof listener->address) == 0) {
        listener->socket = descriptor;
    } else {
        fail_system(listener, "make", error);
        close(descriptor);
    }
    umask(mask);
    return listener->socket >= 0;
}

static bool admit_group(const struct listener *listener, const char *name, struct error *error) {
    const char *path = listener->address.sun_path;
    const struct group *group = getgrnam(name);
    if (!group) return fail(error, UOPD_INVALID, "--group: there is no group \"%s\"", name);
    return (lchown(path, (uid_t)-1, group->gr_gid) == 0 && chmod(path, 0660) == 0) ||
           fail_system(listener, "give the group access to", error);
}

static bool adopt(struct listener *listener, int count, struct error *error) {
    int descriptor = SYSTEMD_FIRST_SOCKET, listening = 0, type = 0;
    socklen_t size = sizeof(int), address_size = sizeof listener->address - 1;
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size);
    getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size);
    getsockname(descriptor, (void *)&listener->address, &address_size);
    /* Limits follow the peer's user, which only a Unix socket tells. */
    if (count != 1 || !listening || type != SOCK_STREAM || listener->address.sun_family != AF_UNIX)
        return fail(error, UOPD_INVALID,
                    "socket activation must pass one listening Unix socket; give the unit one "
                    "ListenStream=PATH, and Accept=no");
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
    listener->socket = descriptor;
    return true;
}

bool listener_open(struct listener *listener, const char *path, const char *group,
                   struct error *error) {
    *listener = (struct listener){.socket = -1, .lock = -1};
    int passed = systemd_socket_count();
    if (passed) return adopt(listener, passed, error);
    if (group && !address_is_given(path))
        return fail(error, UOPD_INVALID,
                    "--group needs --socket: the default socket is in a private directory");

    if (address_choose(path, &listener->address, error) && take_lock(listener, error) &&
        remove_stale_socket(listener, error) && bind_privately(listener, error) &&
        (!group || admit_group(listener, group, error)) &&
        (listen(listener->socket, SOMAXCONN) == 0 || fail_system(listener, "listen on", error)))
        return true;
    listener_close(listener);
    return false;
}

void listener_close(struct listener *listener) {
    if (listener->lock >= 0) {
        if (listener->socket >= 0) unlink(listener->address.sun_path);
        unlink(address_companion(&listener->address, LOCK_SUFFIX).path);
        close(listener->lock);
    }
    if (listener->socket >= 0) close(listener->socket);
    listener->socket = listener->lock = -1;
}

bool listener_close_if_unwanted(struct listener *listener) {
    struct companion name = address_companion(&listener->address, DIAL_LOCK_SUFFIX);
    int lock = open(name.path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    bool wanted = (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0) ||
                  poll(&(struct pollfd){.fd = listener->socket, .events = POLLIN}, 1, 0) > 0;
    if (!wanted) listener_close(listener);
    if (lock >= 0) close(lock);
    return !wanted;
}

#include "daemon/cli/systemd.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"

static long number_from_environment(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

int systemd_socket_count(void) {
    if (number_from_environment("LISTEN_PID") != getpid()) return 0;
    return (int)number_from_environment("LISTEN_FDS");
}

bool systemd_has_watchdog(void) {
    return number_from_environment("WATCHDOG_USEC") > 0;
}

void systemd_notify(const char *state) {
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = path ? strlen(path) : 0;
    if (!length || length >= sizeof address.sun_path) return;
    memcpy(address.sun_path, path, length);
    if (*path == '@') address.sun_path[0] = '\0'; /* the abstract namespace */

    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (descriptor < 0 || sendto(descriptor, state, strlen(state), 0, (void *)&address, size) < 0)
        log_warning("cannot send %s to %s: %s", state, path, strerror(errno));
    if (descriptor >= 0) close(descriptor);
}

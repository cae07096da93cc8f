/* `uopd compile`: the child that the daemon runs its compiler in. */
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/cli/commands.h"
#include "device/compile/compiler.h"

static void end_group(int number) {
    (void)number;
    kill(0, SIGKILL);
}

int command_compile(int argc, char **argv) {
    (void)argc, (void)argv;
    if (getpgrp() == getpid()) { /* as the daemon starts it: go with the daemon, helpers and all */
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        signal(SIGHUP, end_group);
        prctl(PR_SET_PDEATHSIG, SIGHUP);
    }
    return compiler_serve(STDIN_FILENO);
}

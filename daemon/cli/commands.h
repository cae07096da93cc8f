/* The subcommands of `uopd`. Each takes the arguments from its own name on, and returns an exit
 * code. */
#ifndef UOPD_COMMANDS_H
#define UOPD_COMMANDS_H

/* X(name, summary); a command without a summary is for the daemon's own use. */
#define COMMANDS(X)                                                                                \
    X(serve, "run the daemon")                                                                     \
    X(status, "show the daemon's device, clients and counters")                                    \
    X(submit, "run a saved model")                                                                 \
    X(inspect, "show a saved model's inputs, outputs and programs")                                \
    X(load, "keep a saved model in the daemon, under a name")                                      \
    X(models, "list the models that it keeps")                                                     \
    X(unload, "let one of them go")                                                                \
    X(trace, "record the worker's timeline, for Perfetto")                                         \
    X(doctor, "check the driver, the compiler and the device")                                     \
    X(compile, NULL)

#define DECLARE_COMMAND(name, summary) int command_##name(int argc, char **argv);
COMMANDS(DECLARE_COMMAND)

#endif

/* `uopd load` and `uopd unload`: give a saved model a name in the daemon, and take it away. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/outcome.h"
#include "daemon/cli/progress.h"
#include "protocol/client/dial.h"
#include "protocol/client/publish.h"

#define EXIT_CODES                                                                                 \
    "Exit codes: 0 done, 1 it failed, 2 bad usage, 3 a bad file or name, 4 no daemon.\n"

static const char load_usage[] =
    "usage: uopd load NAME MODEL.json [OPTION]...\n\n"
    "Keeps a saved model in the daemon until it is unloaded. Clients attach to it by name, and\n"
    "share its weights. Loading a name again swaps the model, and no call fails. Names are\n"
    "each user's own; root may give USER/NAME.\n\n"
    "  --share          let other users attach\n"
    "  --private        do not, although the model that it replaces did\n"
    "  --together AXIS  rows along this axis (a number or a name) are independent, so calls\n"
    "                   that wait may run as one; it needs entries for several sizes of the axis\n"
    "  --external FILE  has the bytes of the model's external buffer, if it has one\n"
    "  --socket PATH    use this daemon ($UOPD_SOCKET)\n\n" EXIT_CODES;

static const char unload_usage[] =
    "usage: uopd unload NAME [--socket PATH]\n\n"
    "Frees a model's name, and its memory once the clients that are attached have left.\n\n"
    "  --socket PATH  use this daemon ($UOPD_SOCKET)\n\n" EXIT_CODES;

static const struct option options[] = {
    {"share", no_argument, NULL, 'a'},
    {"private", no_argument, NULL, 'p'},
    {"together", required_argument, NULL, 't'},
    {"external", required_argument, NULL, 'e'},
    {"socket", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {0},
};
static const struct option *const unload_options = options + 4;

int command_load(int argc, char **argv) {
    const char *socket = NULL;
    struct uopd_publish_options wishes = {0};
    struct load_extras extras = {0};
    for (int option; (option = options_next(argc, argv, options, 2)) != -1;) {
        switch (option) {
        case 'a': wishes.share = UOPD_SHARE_WITH_ALL; break;
        case 'p': wishes.share = UOPD_SHARE_WITH_NONE; break;
        case 'e': extras.external = optarg; break;
        case 't': wishes.together = optarg; break;
        case 's': socket = optarg; break;
        case 'h': fputs(load_usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    if (argc - optind != 2) {
        log_error("give a name and a batch file; see `uopd load --help`");
        return EXIT_USAGE;
    }
    struct error error;
    uopd_session *session;
    extras.on_progress = progress_start(socket);
    bool ok = session_connect(socket, 0, &session, &error) &&
              publish_file(session, argv[optind], argv[optind + 1], &wishes, extras, &error);
    if (ok) log_publish_warning(argv[optind + 1]);
    uopd_disconnect(session);
    return ok ? EXIT_SUCCESS : outcome_of(&error);
}

int command_unload(int argc, char **argv) {
    const char *socket = NULL;
    for (int option; (option = options_next(argc, argv, unload_options, 1)) != -1;) {
        switch (option) {
        case 's': socket = optarg; break;
        case 'h': fputs(unload_usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    if (optind == argc) {
        log_error("name a model; see `uopd unload --help`");
        return EXIT_USAGE;
    }
    struct error error;
    struct sockaddr_un address;
    uopd_session *session = NULL;
    bool ok = dial_find(socket, &address, &error) &&
              session_connect(address.sun_path, 0, &session, &error) &&
              succeeded(uopd_model_unload(session, argv[optind]), &error);
    uopd_disconnect(session);
    return ok ? EXIT_SUCCESS : outcome_of(&error);
}

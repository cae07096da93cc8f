/* `uopd trace`: records what a running daemon's worker does, for Perfetto, and sums it up. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/trace_summary.h"
#include "protocol/base/files.h"
#include "protocol/client/dial.h"
#include "protocol/client/exchange.h"

enum { MAX_SECONDS = 600 };

static const char usage[] =
    "usage: uopd trace FILE.json [OPTION]...\n\n"
    "Records each workgroup's work and waits as a timeline that ui.perfetto.dev opens,\n"
    "and ranks programs by the time that they lose against their floor. Run it while\n"
    "clients are at work.\n\n"
    "  --json         print the ranking as JSON, and all of it\n"
    "  --seconds N    record for this long (1), or until about 100,000 runs are held\n"
    "  --socket PATH  trace this daemon ($UOPD_SOCKET)\n";

static const struct option options[] = {
    {"json", no_argument, NULL, 'j'},
    {"seconds", required_argument, NULL, 't'},
    {"socket", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static void keep_text(void *text, const char *piece, size_t size) {
    bytes_append(text, piece, size);
}

static bool record(const char *socket, double seconds, struct bytes *text, struct error *error) {
    struct sockaddr_un address;
    uopd_session *session = NULL;
    bool ok = dial_find(socket, &address, error) &&
              succeeded(uopd_connect(address.sun_path, &session), error) &&
              succeeded(uopd_trace(session, (uint64_t)(seconds * 1000), keep_text, text), error);
    uopd_disconnect(session);
    return ok && (!text->failed || fail_memory(error));
}

static bool trace(const char *path, const char *socket, double seconds, bool as_json,
                  struct error *error) {
    struct bytes text = {0};
    struct draft draft;
    bool ok = (draft_open(&draft, path, error) || fail_at(error, "%s", path)) &&
              record(socket, seconds, &text, error) &&
              ((draft_write(&draft, text.data, text.size, error) && draft_sync(&draft, error) &&
                draft_commit(&draft, error)) ||
               fail_at(error, "%s", path)) &&
              trace_summarise(&text, as_json, error);
    draft_close(&draft);
    bytes_free(&text);
    return ok;
}

int command_trace(int argc, char **argv) {
    const char *socket = NULL;
    char *rest = "";
    double seconds = 1;
    bool as_json = false;
    for (int option; (option = options_next(argc, argv, options, 1)) != -1;) {
        switch (option) {
        case 'j': as_json = true; break;
        case 't': seconds = strtod(optarg, &rest); break;
        case 's': socket = optarg; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: return EXIT_USAGE;
        }
    }
    if (*rest || !(seconds >= 0.001 && seconds <= MAX_SECONDS)) {
        log_error("--seconds takes a number from 0.001 to %d", MAX_SECONDS);
        return EXIT_USAGE;
    }
    if (optind == argc) {
        log_error("name a file to write; see `uopd trace --help`");
        return EXIT_USAGE;
    }
    struct error error;
    if (trace(argv[optind], socket, seconds, as_json, &error)) return EXIT_SUCCESS;
    log_error("%s", error.text);
    return EXIT_FAILURE;
}

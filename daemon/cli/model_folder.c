#include "daemon/cli/model_folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/cli/outcome.h"
#include "protocol/client/publish.h"

static int is_batch_file(const struct dirent *entry) {
    return fnmatch("*.json", entry->d_name, FNM_PERIOD | FNM_CASEFOLD) == 0;
}

static void load(const char *folder, char *name, const char *socket) {
    struct bytes path = {0};
    struct error error;
    uopd_session *session = NULL;
    bytes_print(&path, "%s/%s", folder, name);
    *strrchr(name, '.') = '\0';
    struct uopd_publish_options options = {.share = UOPD_SHARE_WITH_ALL};
    if ((!path.failed || fail_memory(&error)) && session_connect(socket, 0, &session, &error) &&
        publish_file(session, name, path.data, &options, (struct load_extras){0}, &error)) {
        log_publish_warning(path.data);
        log_info("loaded model %s", name);
    } else {
        log_error("cannot load model %s: %s", name, error.text);
    }
    uopd_disconnect(session);
    bytes_free(&path);
}

void model_folder_load(const char *folder, const char *socket) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_batch_file, alphasort);
    if (count < 0) log_warning("cannot list the models in %s: %m", folder);
    for (int i = 0; i < count; i++) {
        load(folder, entries[i]->d_name, socket);
        free(entries[i]);
    }
    free((void *)entries);
}

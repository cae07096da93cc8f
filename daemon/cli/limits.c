#include "daemon/cli/limits.h"

#include <jansson.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/cli/options.h"
#include "protocol/base/files.h"
#include "protocol/format/fields.h"

#define FIELD(name) #name, offsetof(struct limits, name)
#define SIZE 0, INT64_MAX, true
#define COUNT 0, UINT32_MAX, false

static const struct limit {
    const char *name;
    size_t offset;
    uint64_t least, most;
    bool is_size;
    const char *built_in, *meaning;
} table[] = {
    {FIELD(sessions), COUNT, "256", "connections at once"},
    {FIELD(memory), SIZE, "0", "bytes of device memory"},
    {FIELD(host_memory), SIZE, "4G", "bytes held for programs and stored batches"},
    {FIELD(programs), COUNT, "262144", "programs at once"},
    {FIELD(queued), COUNT, "1024", "requests on the device at once, for each session"},
    {FIELD(compile_seconds), COUNT, "120", "time to compile one program"},
    {FIELD(run_seconds), COUNT, "600", "time to run one batch"},
    {FIELD(priority), 1, 16, false, "4", "length of a turn on the worker, from 1 to 16"},
};

static bool set_limit(struct limits *limits, const char *name, size_t name_length, const char *text,
                      struct error *error) {
    for (const struct limit *limit = table; limit < table + COUNT_OF(table); limit++) {
        if (strlen(limit->name) != name_length || memcmp(limit->name, name, name_length) != 0)
            continue;
        uint64_t value;
        if (!parse_number(text, limit->is_size, &value, error))
            return fail_at(error, "%s", limit->name);
        if (value < limit->least || value > limit->most)
            return fail(error, UOPD_INVALID, "%s: %s is not between %ju and %ju", limit->name, text,
                        (uintmax_t)limit->least, (uintmax_t)limit->most);
        memcpy((char *)limits + limit->offset, &value, sizeof value);
        return true;
    }
    return fail(error, UOPD_INVALID, "there is no limit \"%.*s\"; `uopd serve --help` lists them",
                (int)name_length, name);
}

static bool apply_assignments(struct limits *limits, const char *const *assignments,
                              struct error *error) {
    for (; *assignments; assignments++) {
        const char *text = *assignments, *equals = strchr(text, '=');
        if (!equals) return fail(error, UOPD_INVALID, "--limit: \"%s\" is not NAME=VALUE", text);
        if (!set_limit(limits, text, (size_t)(equals - text), equals + 1, error))
            return fail_at(error, "--limit");
    }
    return true;
}

static bool apply_object(struct limits *limits, json_t *object, struct error *error) {
    if (object && !json_is_object(object))
        return fail(error, UOPD_INVALID, "expected an object, such as {\"memory\": \"8G\"}");
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value) {
        char written[64] = "";
        json_dumpb(value, written, sizeof written - 1, JSON_ENCODE_ANY | JSON_COMPACT);
        const char *text = json_is_string(value) ? json_string_value(value) : written;
        if (!set_limit(limits, name, strlen(name), text, error)) return false;
    }
    return true;
}

static bool find_user(const char *name, uid_t *user, struct error *error) {
    const struct passwd *account = getpwnam(name);
    uint64_t number = account ? account->pw_uid : 0;
    if (!account && (!parse_number(name, false, &number, error) || number >= (uid_t)-1))
        return fail(error, UOPD_INVALID, "there is no such user; give a name or a number");
    *user = (uid_t)number;
    return true;
}

static bool add_users(struct settings *settings, json_t *entries, struct error *error) {
    if (!json_object_size(entries)) return true;
    struct user_limits *users = calloc(json_object_size(entries), sizeof *users);
    if (!users) return fail_memory(error);
    settings->users = users;
    const char *name;
    json_t *object;
    json_object_foreach (entries, name, object) {
        struct user_limits *entry = &users[settings->user_count++];
        entry->limits = settings->limits;
        if (!find_user(name, &entry->user, error) || !apply_object(&entry->limits, object, error))
            return fail_at(error, "user \"%s\"", name);
        for (const struct user_limits *earlier = users; earlier < entry; earlier++)
            if (earlier->user == entry->user)
                return fail(error, UOPD_INVALID, "user \"%s\" is listed twice", name);
    }
    return true;
}

/* Stores the document in `root`, for the caller to release even after a failure. */
static bool read_file(const char *path, json_t **root, struct error *error) {
    enum { MAX_SIZE = 64 << 20 };
    struct bytes content = {0};
    json_error_t problem;
    bool readable = file_read(path, MAX_SIZE, &content, error);
    struct cursor text = fields_skip_mark((struct cursor){content.data, content.size});
    *root = readable ? json_loadb(text.data, text.size, JSON_REJECT_DUPLICATES, &problem) : NULL;
    bytes_free(&content);
    if (!readable) return fail_at(error, "%s", path);
    if (!*root) return fail(error, UOPD_INVALID, "%s:%d: %s", path, problem.line, problem.text);
    json_t *defaults;
    if (json_unpack_ex(*root, &problem, 0, "{s?o, s?{}!}", "default", &defaults, "users") != 0)
        return fail(error, UOPD_INVALID, "%s: %s; expected {\"default\": {...}, \"users\": {...}}",
                    path, problem.text);
    return true;
}

bool limits_load(struct settings *settings, const char *path, const char *const *assignments,
                 struct error *error) {
    struct limits *limits = &settings->limits;
    for (size_t i = 0; i < COUNT_OF(table); i++)
        set_limit(limits, table[i].name, strlen(table[i].name), table[i].built_in, error);
    if (!path) return apply_assignments(limits, assignments, error);

    json_t *root;
    bool loaded =
        read_file(path, &root, error) &&
        (apply_object(limits, json_object_get(root, "default"), error) ||
         fail_at(error, "%s: default", path)) &&
        apply_assignments(limits, assignments, error) &&
        (add_users(settings, json_object_get(root, "users"), error) || fail_at(error, "%s", path));
    json_decref(root);
    return loaded;
}

void limits_describe(FILE *stream) {
    for (size_t i = 0; i < COUNT_OF(table); i++)
        fprintf(stream, "  %-16s %7s  %s\n", table[i].name, table[i].built_in, table[i].meaning);
}

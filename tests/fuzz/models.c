/* A libFuzzer target for model files. Each input changes some values of a good file. Whatever still
 * reads is made into a model, run, made resident and attached to, against the real server. */
#include <jansson.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "protocol/uopd.h"
#include "tests/daemon/inner_daemon.h"
#include "tests/fuzz/choices.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum { MOST_PORTS = 16, LARGEST_PORT = 8192, COMPANY = 2 };

#define ENTRY(name, rows)                                                                          \
    "{'name': '" name "', 'inputs': [{'name': 'x', 'dtype': 'i32', 'shape': [" rows ", 2],"        \
    "'axes': ['rows', null]}, {'name': 'n', 'least': 0, 'most': 4}],"                              \
    "'outputs': [{'name': 'y', 'dtype': 'i32', 'shape': [" rows ", 2], 'axes': ['rows', null]}],"  \
    "'calls': [{'copy': 'x', 'to': 'y'}, {'program': 'p', 'views': ['t', 'x'], 'scalars': "        \
    "['n']}]}"
#define PORTS(shape)                                                                               \
    "'inputs': [{'name': 'x', 'dtype': 'i32', 'shape': [" shape ", 2]},"                           \
    "{'name': 'n', 'least': 0, 'most': 4}],"                                                       \
    "'outputs': [{'name': 'y', 'dtype': 'i32', 'shape': [" shape ", 2]}],"
#define ARRAY(name, kind, count, more)                                                             \
    "{'name': '" name "', 'kind': '" kind "', 'dtype': 'i32', 'shape': [" count "]" more "}"

/* clang-format off */
static char sample[] =
    "{'uopd_batch': 3, 'pad': true, 'aliases': [], 'comment': 'external',"
    " 'unscheduled': {'kernels': [[['sink', 'void', []]]], 'entries': [{'calls': []}]},"
    " 'buffers': ["
        ARRAY("t", "scratch", "2", "") ","
        ARRAY("cache", "zeros", "1120", "") ","
        ARRAY("z", "zeros", "4", "") "],"
    " 'programs': {'p': ['%0 = buffer i32 2', '%1 = buffer i32 2', '%2 = scalar i32 0 4',"
    "                    '%3 = load i32 %1 %2', 'store %0 %2 %3']},"
    " 'entries': [" ENTRY("one", "1") "," ENTRY("four", "4") "],"
    " 'together': {'slots': 3, 'pages': 3, 'positions': 70, 'page_table': 'table',"
    "   'buffers': ["
          ARRAY("table", "zeros", "2", "") ","
          ARRAY("roster", "zeros", "4", "") ","
          ARRAY("tables", "pool", "12", ", 'of': 'table'") ","
          ARRAY("zs", "pool", "12", ", 'of': 'z'") ","
          ARRAY("caches", "pool", "3072", ", 'of': 'cache', 'lines': 2") "],"
    "   'entries': ["
    "     {'name': 'one', 'reach': ['n', 62]," PORTS("1")
    "      'calls': [{'copy': 'x', 'to': 'y'}, {'copy': 'x', 'to': ['z', 0, 8]},"
    "                {'copy': 'table', 'to': ['caches', 0, 8]}]},"
    "     {'name': 'two', 'for': 'one', 'rows': 2, 'roster': 'roster'," PORTS("2, 1")
    "      'calls': [{'copy': 'roster', 'to': 'y'}, {'copy': 'x', 'to': ['zs', 0, 16]}]}]}}";
/* clang-format on */

static json_t *original;
static uopd_session *session, *others[COMPANY];
static int file;

/* Some value of the document, or the document itself. */
static json_t *choose_value(struct cursor *choices, json_t *value, unsigned depth) {
    size_t count = json_is_array(value) ? json_array_size(value) : json_object_size(value);
    if (!count || !depth) return value;
    size_t index = choose(choices, (uint32_t)count);
    void *member = json_object_iter(value);
    for (size_t i = 0; member && i < index; i++) member = json_object_iter_next(value, member);
    return choose_value(
        choices, member ? json_object_iter_value(member) : json_array_get(value, index), depth - 1);
}

static void change(struct cursor *choices, json_t *document) {
    static const char *const keys[] = {"name",  "shape", "view",  "axes", "kind",  "to",
                                       "dtype", "of",    "lines", "for",  "reach", "state"};
    json_t *target = choose_value(choices, document, 1 + choose(choices, 6));
    json_t *other = json_deep_copy(choose_value(choices, original, 1 + choose(choices, 6)));
    if (json_is_integer(target))
        json_integer_set(target, choose_number(choices));
    else if (json_is_string(target) && json_is_string(other))
        json_string_set(target, json_string_value(other));
    else if (json_is_object(target))
        json_object_set(target, keys[choose(choices, COUNT_OF(keys))], other);
    else if (json_array_size(target) && one_in(choices, 2))
        json_array_remove(target, choose(choices, (uint32_t)json_array_size(target)));
    else
        json_array_append(target, one_in(choices, 2) ? other : json_array_get(target, 0));
    json_decref(other);
}

static bool is_small(uopd_model *model) {
    const struct uopd_model_info *info = uopd_model_info(model);
    bool small = info->input_count <= MOST_PORTS && info->output_count <= MOST_PORTS;
    for (uint32_t i = 0; small && i < info->input_count; i++)
        small = info->inputs[i].size <= LARGEST_PORT;
    for (uint32_t i = 0; small && i < info->output_count; i++)
        small = info->outputs[i].size <= LARGEST_PORT;
    return small;
}

static void run(uopd_model *model) {
    static int64_t zeros[LARGEST_PORT / 8], results[LARGEST_PORT / 8];
    const void *inputs[MOST_PORTS];
    void *outputs[MOST_PORTS];
    for (unsigned i = 0; i < MOST_PORTS; i++) inputs[i] = zeros, outputs[i] = results;
    if (is_small(model)) uopd_model_run(model, inputs, outputs);
}

static void copy_state(uopd_model *model) {
    static char bytes[LARGEST_PORT];
    const struct uopd_model_info *info = uopd_model_info(model);
    for (const struct uopd_port *array = info->state; array < info->state + info->state_count;
         array++) {
        if (array->size > sizeof bytes) continue;
        uopd_model_read(model, array->name, bytes, array->size);
        memset(bytes, 1, array->size);
        uopd_model_write(model, array->name, bytes, array->size);
    }
}

/* Forks of an attached model loop side by side, and so have rounds that run together. */
static void keep_company(uopd_model *model) {
    static const int64_t zeros[LARGEST_PORT / 8];
    const void *inputs[MOST_PORTS];
    uopd_model *forks[COMPANY] = {0};
    uopd_loop *loops[COMPANY] = {0};
    for (unsigned i = 0; i < MOST_PORTS; i++) inputs[i] = zeros;
    for (unsigned i = 0; i < COMPANY; i++)
        if (uopd_model_fork(model, others[i], &forks[i]) == UOPD_OK && is_small(forks[i]))
            uopd_loop_create(forks[i], inputs, &(struct uopd_loop_options){.rounds = 8}, &loops[i]);
    for (unsigned i = 0; i < COMPANY; i++) {
        const void *const *outputs;
        if (loops[i]) uopd_loop_next(loops[i], &outputs);
        uopd_loop_destroy(loops[i]);
        uopd_model_destroy(forks[i]);
    }
}

/* Takes the model, which may be NULL. */
static void exercise(struct cursor *choices, uopd_model *model) {
    struct uopd_port shapes[] = {{"x", .rank = 2, .shape = {choose(choices, 6), 2}},
                                 {"n", .is_integer = true}};
    uopd_model *entry = NULL;
    if (!model) return;
    run(model);
    if (one_in(choices, 2)) keep_company(model);
    if (one_in(choices, 2)) copy_state(model);
    if (uopd_model_fit(model, shapes, COUNT_OF(shapes), &entry) == UOPD_OK) run(entry);
    uopd_model_reset(model);
    uopd_model_destroy(model);
    if (entry) run(entry);
    uopd_model_destroy(entry);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct cursor choices = {(const char *)data, size};
    json_t *document = json_deep_copy(original);
    for (unsigned changes = choose(&choices, 4); changes--;) change(&choices, document);
    REQUIRE(ftruncate(file, 0) == 0 && lseek(file, 0, SEEK_SET) == 0 &&
                json_dumpfd(document, file, 0) == 0,
            "cannot write the file");
    json_decref(document);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);

    uopd_model *model;
    struct uopd_publish_options options = {.together = one_in(&choices, 2) ? "rows" : NULL};
    uopd_model_load(session, path, &model);
    exercise(&choices, model);
    if (uopd_model_publish(session, "fuzzed", path, &options) == UOPD_OK) {
        REQUIRE(uopd_model_attach(session, "fuzzed", &model) == UOPD_OK, "%s", uopd_error());
        exercise(&choices, model);
    }
    uopd_synchronize(session);
    REQUIRE(uopd_check(session) == UOPD_OK, "%s", uopd_error());
    return 0;
}

static void finish(void) {
    uopd_disconnect(session);
    for (unsigned i = 0; i < COMPANY; i++) uopd_disconnect(others[i]);
    json_decref(original);
    REQUIRE(inner_daemon_stop(), "the daemon did not drain");
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *path = inner_daemon_start((struct settings){
        .device = "cpu", .tier = TIER_INTERPRET, .workgroups = 1, .limits.memory = 64 << 20});
    for (char *quote = sample; (quote = strchr(quote, '\''));) *quote = '"';
    original = json_loads(sample, 0, NULL);
    file = memfd_create("model", MFD_CLOEXEC);
    REQUIRE(path && original && uopd_connect(path, &session) == UOPD_OK, "cannot start");
    for (unsigned i = 0; i < COMPANY; i++)
        REQUIRE(uopd_connect(path, &others[i]) == UOPD_OK, "cannot connect");
    atexit(finish);
    return 0;
}

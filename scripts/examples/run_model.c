/* Runs a saved model with libuopd, and prints where each float32 output is greatest.
 *
 *     cc run_model.c $(pkg-config --cflags --libs uopd) -o run_model
 *     ./run_model model.json INPUT...
 *
 * An INPUT is a number for an integer, or else a file of raw values, as numpy's tofile writes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uopd.h>

static void quit(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static void check(enum uopd_status status) {
    if (status != UOPD_OK) quit("uopd", uopd_error());
}

static void *allocate(size_t size) {
    void *memory = malloc(size + 1);
    if (!memory) quit("run_model", "out of memory");
    return memory;
}

static void *read_input(const struct uopd_port *port, const char *argument) {
    void *data = allocate(port->size);
    if (port->is_integer) {
        char *end;
        *(int64_t *)data = strtoll(argument, &end, 10);
        if (*end) quit(argument, "expected a whole number");
        return data;
    }
    FILE *file = fopen(argument, "rb");
    if (!file) quit(argument, "cannot open it");
    if (fread(data, 1, port->size + 1, file) != port->size)
        quit(argument, "its size is not the input's; see `uopd inspect`");
    fclose(file);
    return data;
}

static void print_greatest(const struct uopd_port *port, const float *values) {
    size_t best = 0;
    for (size_t i = 1; i < port->size / sizeof *values; i++)
        if (values[i] > values[best]) best = i;
    printf("%s: greatest at %zu, %.9g\n", port->name, best, values[best]);
}

int main(int argc, char **argv) {
    if (argc < 2) quit("usage", "run_model MODEL.json INPUT...");
    uopd_session *session;
    uopd_model *model;
    check(uopd_connect(NULL, &session));
    check(uopd_model_load(session, argv[1], &model));

    const struct uopd_model_info *info = uopd_model_info(model);
    if (info->warning) fprintf(stderr, "%s: %s\n", argv[1], info->warning);
    if ((uint32_t)argc - 2 != info->input_count) quit(argv[1], "give an INPUT for each input");
    void **inputs = allocate(info->input_count * sizeof *inputs);
    void **outputs = allocate(info->output_count * sizeof *outputs);
    for (uint32_t i = 0; i < info->input_count; i++)
        inputs[i] = read_input(&info->inputs[i], argv[2 + i]);
    for (uint32_t i = 0; i < info->output_count; i++) outputs[i] = allocate(info->outputs[i].size);

    check(uopd_model_run(model, (const void *const *)inputs, outputs));

    for (uint32_t i = 0; i < info->output_count; i++) {
        if (info->outputs[i].size && strcmp(info->outputs[i].dtype, "f32") == 0)
            print_greatest(&info->outputs[i], outputs[i]);
        free(outputs[i]);
    }
    for (uint32_t i = 0; i < info->input_count; i++) free(inputs[i]);
    free(inputs);
    free(outputs);
    uopd_model_destroy(model);
    uopd_disconnect(session);
    return EXIT_SUCCESS;
}

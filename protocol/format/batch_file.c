#include "protocol/format/batch_file.h"

#include <stdlib.h>
#include <string.h>

const char *const buffer_kind_names[] = {"stored", "zeros", "scratch", "external", "pool"};

static void ports_free(struct file_ports *ports) {
    free(ports->ports);
    free(ports->views);
    free(ports->axes);
    free(ports->strides);
}

void batch_file_free(struct batch_file *file) {
    for (uint32_t i = 0; i < file->program_count; i++) {
        bytes_free(&file->programs[i].text);
        program_free(&file->programs[i].parsed);
        free(file->programs[i].accesses);
    }
    for (uint32_t i = 0; i < file->entry_count; i++) {
        ports_free(&file->entries[i].inputs);
        ports_free(&file->entries[i].outputs);
        bytes_free(&file->entries[i].calls);
        bytes_free(&file->entries[i].views);
        bytes_free(&file->entries[i].scalars);
    }
    free(file->programs);
    free(file->entries);
    free(file->buffers);
    ports_free(&file->state);
    json_decref(file->state_numbers);
    json_decref(file->document);
    *file = (struct batch_file){0};
}

struct device_text describe_device(const struct uopd_device *device) {
    struct device_text described;
    char count[24] = "";
    if (device->workgroups) snprintf(count, sizeof count, ", %u workgroups", device->workgroups);
    snprintf(described.text, sizeof described.text, "%s (%s, waves of %u%s)", device->name,
             device->architecture, device->wave_size, count);
    return described;
}

uint64_t batch_file_size_of(const struct batch_file *file, enum buffer_kind kind) {
    uint64_t size = 0;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == kind) size += file->buffers[i].array.size;
    return size;
}

const char *stream_suffix(const char *name, const char *stem) {
    if (strncmp(name, stem, strlen(stem)) != 0) return NULL;
    const char *suffix = name + strlen(stem);
    bool numbered = *suffix == '.' && suffix[1] && !suffix[1 + strspn(suffix + 1, "0123456789")];
    return !*suffix || numbered ? suffix : NULL;
}

bool state_find(const struct batch_file *file, const char *name, uint32_t *index,
                struct error *error) {
    const json_t *number = json_object_get(file->state_numbers, name);
    *index = (uint32_t)json_integer_value(number) - 1;
    return number ||
           port_find(file->state.ports, file->state.count, "stored array", name, index, error);
}

bool entry_inputs_overlap(const struct file_entry *entry) {
    const struct uopd_view *first = entry->inputs.views;
    for (const struct uopd_view *view = first; view < first + entry->inputs.count; view++)
        for (const struct uopd_view *other = first; view->buffer && other < view; other++)
            if (other->buffer == view->buffer && other->offset < view->offset + view->size &&
                view->offset < other->offset + other->size)
                return true;
    return false;
}

struct uopd_batch entry_batch(const struct file_entry *entry) {
    return (struct uopd_batch){
        .calls = (const struct uopd_call *)entry->calls.data,
        .views = (const struct uopd_view *)entry->views.data,
        .scalars = (const struct uopd_scalar *)entry->scalars.data,
        .call_count = (uint32_t)(entry->calls.size / sizeof(struct uopd_call)),
        .view_count = (uint32_t)(entry->views.size / sizeof(struct uopd_view)),
        .scalar_count = (uint32_t)(entry->scalars.size / sizeof(struct uopd_scalar)),
        .variable_count = entry->integer_count,
    };
}

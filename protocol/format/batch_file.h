/* A batch file, read and checked as far as that can be done without a daemon.
 *
 *     buffers, programs     what all entries have in common
 *     entries               each a batch: its inputs, its outputs and its calls
 *     state                 the arrays that the weights file holds
 *
 * docs/batch-files.md describes the format. Names point into the JSON document, which is kept. */
#ifndef UOPD_BATCH_FILE_H
#define UOPD_BATCH_FILE_H

#include "protocol/format/fields.h"
#include "protocol/format/port.h"

enum {
    BATCH_FILE_VERSION = 2,
    BATCH_FILE_MAX_SIZE = 1 << 30,
    BATCH_FILE_MAX_INTEGERS = 64,
};

/* The key, in a batch file and in its weights' metadata, that shows they were saved together. */
#define WEIGHTS_ID_KEY "weights_id"

/* The state behind random numbers, each u32 [2]. The key's second word is the seed. */
#define RANDOM_KEY "random.key"
#define RANDOM_COUNT "random.count"

enum buffer_kind {
    BUFFER_STORED,  /* starts with its bytes in the weights file */
    BUFFER_ZEROS,   /* starts with zeros, and is not saved */
    BUFFER_SCRATCH, /* its bytes matter only within one run */
    BUFFER_KIND_COUNT,
};
extern const char *const buffer_kind_names[BUFFER_KIND_COUNT];

enum buffer_use {
    USED_BY_WRITER = 1, /* some call may write to it */
    USED_AS_INPUT = 2,  /* some input lies in it */
    USED_AS_PORT = 4,   /* all of it is an input, or an output */
    USED_AS_LEFT = 8,   /* some entry reads it before writing to it, and so sees an earlier run */
};

struct file_buffer {
    struct uopd_port array;
    enum buffer_kind kind;
    uint8_t uses; /* of enum buffer_use */
};

struct file_program {
    const char *name;
    struct bytes text;
    struct program parsed;
    uint8_t *accesses; /* for each of its views, an enum access */
    uint32_t view_count, scalar_count, call_count;
};

/* Named arrays. Each lies in its view; an integer has none. */
struct file_ports {
    struct uopd_port *ports;
    struct uopd_view *views;
    const json_t **axes; /* for each, NULL or the names of its axes */
    uint32_t count;
};

struct file_entry {
    const char *name;
    struct file_ports inputs, outputs;
    const json_t *coupled; /* NULL, or the names of the axes whose rows are not independent */
    uint32_t integer_count;
    struct bytes calls, views, scalars; /* of uopd_call, uopd_view and uopd_scalar */
};

/* Views name buffers, and calls name programs, by their index here plus one. */
struct batch_file {
    json_t *document;
    struct uopd_device made_for; /* zeros if the file does not say */
    const char *weights, *weights_id;
    bool pads;                   /* inputs may be shorter along their named axes */
    struct file_buffer *buffers; /* those listed, then those that ports made for themselves */
    struct file_program *programs;
    struct file_entry *entries;
    struct file_ports state; /* the stored buffers, then their aliases */
    uint32_t buffer_count, listed_buffer_count, stored_count, program_count, entry_count;
};

void batch_file_free(struct batch_file *file);

/* How many bytes the buffers of a kind take. */
uint64_t batch_file_size_of(const struct batch_file *file, enum buffer_kind kind);

/* Whether a run can leave something in the buffer for a later one. */
bool buffer_is_state(const struct file_buffer *buffer);

/* The name of an axis of the `index`th port, or NULL. */
static inline const char *axis_name(const struct file_ports *ports, uint32_t index, uint32_t axis) {
    return json_string_value(json_array_get(ports->axes[index], axis));
}

/* The entry as the daemon takes it, with no scratch. It points into the entry. */
struct uopd_batch entry_batch(const struct file_entry *entry);

#endif

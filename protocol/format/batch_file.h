/* A batch file, read and checked as far as that can be done without a daemon.
 *
 *     buffers, programs     what all entries have in common
 *     entries               each a batch: its inputs, its outputs and its calls
 *     state                 the arrays that the weights file holds
 *     pool                  if it was read for callers that run together: where their state lies
 *
 * docs/batch-files.md describes the format. Names point into the JSON document, which is kept. */
#ifndef UOPD_BATCH_FILE_H
#define UOPD_BATCH_FILE_H

#include "protocol/format/fields.h"
#include "protocol/format/port.h"
#include "protocol/wire/wire.h"

enum {
    BATCH_FILE_VERSION = 3,
    BATCH_FILE_MAX_SIZE = 1 << 30,
    BATCH_FILE_MAX_INTEGERS = 64,
};

/* The key, in a batch file and in its weights' metadata, that shows they were saved together. */
#define WEIGHTS_ID_KEY "weights_id"

/* The key that has the name under which a batch file was saved. */
#define SAVED_AS_KEY "saved_as"

/* The state behind random numbers, each u32 [2]. The key's second word is the seed. */
#define RANDOM_KEY "random.key"
#define RANDOM_COUNT "random.count"

/* If `name` is `stem`, or that with ".N" after it as further random streams have, returns what
 * follows the stem. Otherwise returns NULL. */
const char *stream_suffix(const char *name, const char *stem);

enum buffer_kind {
    BUFFER_STORED,   /* starts with its bytes in the weights file */
    BUFFER_ZEROS,    /* starts with zeros, unless it is state that a save has kept */
    BUFFER_SCRATCH,  /* its bytes matter only within one run */
    BUFFER_EXTERNAL, /* has the bytes of a file that its loader names, and is only read */
    BUFFER_POOL,     /* holds some state for all clients */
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
    uint8_t uses;           /* of enum buffer_use */
    bool is_state;          /* a run can leave something in it for a later one */
    bool is_constant;       /* programs have its values built in, and do not read it */
    const char *saved_name; /* of its tensor in the weights; NULL if a save leaves it out */
    uint32_t pool, lines;   /* as in a wire_model_buffer; the first is an index plus one */
};

struct file_program {
    const char *name;
    struct bytes text;
    struct program parsed;
    uint8_t *accesses; /* for each of its views, an enum access */
    uint32_t view_count, scalar_count, call_count;
};

/* Named arrays. Each lies in its view. An integer has no buffer, and its view's `input` is the
 * index of its variable: those go by the order of their names. */
struct file_ports {
    struct uopd_port *ports;
    struct uopd_view *views;
    const json_t **axes;    /* for each, NULL or the names of its axes */
    const json_t **strides; /* for each, NULL if it lies in row-major order */
    uint32_t count;
};

struct file_entry {
    const char *name;
    struct file_ports inputs, outputs;
    const json_t *coupled; /* NULL, or the names of the axes whose rows are not independent */
    uint32_t integer_count;
    uint32_t first_array; /* its ports' place in a list of the state and then all entries' ports */
    bool changes_state;
    struct wire_reach reach;

    /* 0, unless it does another entry's work for several callers. */
    uint32_t rows;
    uint32_t solo, roster;              /* that entry, and a buffer: each an index plus one */
    struct bytes calls, views, scalars; /* of uopd_call, uopd_view and uopd_scalar */
};

/* Views name buffers, and calls name programs, by their index here plus one. */
struct batch_file {
    json_t *document;
    int64_t version;
    struct uopd_device made_for; /* zeros if the file does not say */
    const char *weights, *weights_id, *saved_as;
    bool pads;                   /* inputs may be shorter along their named axes */
    struct file_buffer *buffers; /* those listed, then those that ports made for themselves */
    struct file_program *programs;
    struct file_entry *entries;
    struct file_ports state; /* the stored buffers, their aliases, and zeros that are state */
    json_t *state_numbers;   /* for each name in the state, its index plus one */
    uint32_t buffer_count, listed_buffer_count, program_count, entry_count;

    /* Entries for several rows come last, and so do their ports' buffers. These count the others.
     */
    uint32_t callable_count, callable_buffer_count;
    struct wire_pool pool; /* its table is a buffer's index plus one */
};

void batch_file_free(struct batch_file *file);

/* Whether `freeze` made it. Each of its steps then writes all that it reads of its zeros. */
static inline bool batch_file_is_frozen(const struct batch_file *file) {
    return file->made_for.wave_size;
}

/* Such as "NVIDIA H200 (sm_90, waves of 32, 131 workgroups)". It may not be printable. */
struct device_text {
    char text[132];
};
struct device_text describe_device(const struct uopd_device *device);

/* How many bytes the buffers of a kind take. */
uint64_t batch_file_size_of(const struct batch_file *file, enum buffer_kind kind);

/* Finds an array of the state by its name. */
bool state_find(const struct batch_file *file, const char *name, uint32_t *index,
                struct error *error);

/* Whether two of the entry's inputs share some bytes. */
bool entry_inputs_overlap(const struct file_entry *entry);

/* The name of an axis of the `index`th port, or NULL. */
static inline const char *axis_name(const struct file_ports *ports, uint32_t index, uint32_t axis) {
    return json_string_value(json_array_get(ports->axes[index], axis));
}

/* The entry as the daemon takes it. It points into the entry. */
struct uopd_batch entry_batch(const struct file_entry *entry);

#endif

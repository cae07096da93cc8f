/* A batch file, read and checked as far as that can be done without a daemon.
 *
 * docs/batch-files.md describes the format. Names point into the JSON document, which is kept. */
#ifndef UOPD_BATCH_FILE_H
#define UOPD_BATCH_FILE_H

#include "protocol/format/port.h"
#include "protocol/format/safetensors.h"

enum {
    BATCH_FILE_VERSION = 1,
    BATCH_FILE_MAX_SIZE = 1 << 30,
    BATCH_FILE_MAX_INTEGERS = 64,
};

/* The key, in a batch file and in its weights' metadata, that shows they were saved together. */
#define WEIGHTS_ID_KEY "weights_id"

enum buffer_kind {
    BUFFER_STORED,  /* starts with its bytes in the weights file */
    BUFFER_ZEROS,   /* starts with zeros, and is not saved */
    BUFFER_SCRATCH, /* its bytes matter only within one run */
    BUFFER_KIND_COUNT,
};
extern const char *const buffer_kind_names[BUFFER_KIND_COUNT];

struct file_buffer {
    struct uopd_port array;
    enum buffer_kind kind;
};

struct file_program {
    const char *name;
    struct bytes text;
    struct program parsed;
    uint32_t call_count;
};

/* The inputs, or the outputs. An array lies in its view; an integer has none. */
struct file_ports {
    struct uopd_port *ports;
    struct uopd_view *views;
    uint32_t count;
};

/* Views name buffers, and calls name programs, by their index here plus one. */
struct batch_file {
    json_t *document;
    struct uopd_device made_for; /* zeros if the file does not say */
    const char *weights, *weights_id;
    struct file_ports inputs, outputs;
    struct file_buffer *buffers; /* those listed, then those that ports made for themselves */
    struct file_program *programs;
    uint32_t buffer_count, listed_buffer_count, program_count, integer_count;
    struct bytes calls, views, scalars; /* of uopd_call, uopd_view and uopd_scalar */
};

/* Whatever these return, the caller later frees the file. The errors of the second name it. */
bool batch_file_parse(struct cursor text, struct batch_file *file, struct error *error);
bool batch_file_read(const char *path, struct batch_file *file, struct error *error);
void batch_file_free(struct batch_file *file);

/* How many bytes the buffers of a kind take. */
uint64_t batch_file_size_of(const struct batch_file *file, enum buffer_kind kind);

/* Opens the weights of the batch file at `path`, if it has any, and checks that they hold every
 * stored buffer. Even on failure they must be closed. */
bool batch_file_open_weights(const struct batch_file *file, const char *path,
                             struct safetensors *weights, struct error *error);

#endif

/* The parts of reading a batch file: reader.c has names, arrays and programs, entry.c an entry's
 * ports and calls, state.c what outlasts a run, together.c what callers that run together
 * need, and document.c the rest. */
#ifndef UOPD_READER_H
#define UOPD_READER_H

#include "protocol/format/batch_file.h"

/* From OWN_BUFFERS on, names last for one entry. */
enum scope {
    BUFFERS,
    PROGRAMS,
    ENTRIES,
    STATE,
    OWN_BUFFERS,
    INTEGERS,
    INPUTS,
    OUTPUTS,
    SCOPE_COUNT
};

enum access {
    READS = 1,
    WRITES = 2,
    SCATTERS = 4, /* which bytes it writes depends on a scalar, or on data */
};

struct reader {
    struct batch_file *file;
    const json_t *together;       /* NULL unless its entries are read in place of the file's own */
    json_t *numbers[SCOPE_COUNT]; /* for each name its number, counting from 1 */
    struct file_entry *entry;     /* the one being read */
    struct uopd_call call;        /* likewise */
    uint32_t *filled_by;          /* for each buffer, the number of the last entry to write it */
};

bool reader_define(struct reader *reader, enum scope scope, const char *name, uint32_t number,
                   struct error *error);
bool reader_look_up(const struct reader *reader, enum scope scope, const json_t *value,
                    uint32_t *number, struct error *error);

/* Reads an object's "name", "dtype" and "shape". */
bool read_array(const json_t *object, struct uopd_port *array, struct error *error);

/* A view is a buffer's name, or [name, offset, size] in bytes. */
bool read_view(const struct reader *reader, const json_t *value, struct uopd_view *view,
               struct error *error);

/* Reads the "view" in which `array` lies. */
bool read_home(const struct reader *reader, const json_t *object, const struct uopd_port *array,
               struct uopd_view *view, struct error *error);

/* Adds an array that lies in `view` to the file's state. */
bool add_state(struct reader *reader, const struct uopd_port *array, struct uopd_view view,
               struct error *error);

/* Reads an element of "aliases". Its context is the reader. */
bool read_alias(void *context, const json_t *object, struct error *error);

/* Once all entries are read, finds the buffers that are state, and the entries that change it. */
bool find_state(struct reader *reader, struct error *error);

/* How the call uses each of its views. */
const uint8_t *call_accesses(const struct batch_file *file, const struct uopd_call *call);

bool read_programs(struct reader *reader, json_t *programs, struct error *error);

/* Adds an entry from an object's "inputs", "outputs" and "calls". */
bool read_entry(struct reader *reader, const char *name, const json_t *object, struct error *error);

/* The document as it is with the entries and programs of its "together", and the buffers of both.
 * The caller owns it. */
json_t *together_unfold(const json_t *document, struct error *error);

/* The first comes after the buffers. The second reads an entry's further keys, after its others. */
bool together_read_pool(struct reader *reader, struct error *error);
bool together_read_entry(struct reader *reader, const json_t *object, struct error *error);

bool ports_allocate(struct file_ports *ports, size_t count);

#endif

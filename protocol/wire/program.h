/* A program: a list of uops in which each names earlier ones as its sources.
 *
 * It has a text form, for people and batch files, and a wire form. Parsing and decoding check only
 * that the list is well formed. Whether it is safe to run is for the daemon's verifier to say.
 * docs/programs.md describes the text form and each op's meaning. */
#ifndef UOPD_PROGRAM_H
#define UOPD_PROGRAM_H

#include "protocol/base/bytes.h"
#include "protocol/base/error.h"
#include "protocol/wire/ops.h"

enum {
    PROGRAM_MAX_UOPS = 1 << 18,
    PROGRAM_MAX_ARGUMENTS = 1000, /* buffers and scalars together */
    PROGRAM_MAX_LANES = 32,
    PROGRAM_MAX_DEPTH = 64,
    PROGRAM_MAX_THREADS = 512,
    PROGRAM_MAX_LOCAL_BYTES = 48 << 10,
    PROGRAM_MAX_PRIVATE_BYTES = 8 << 10,
    PROGRAM_MAX_PRODUCTS = 8,
    PROGRAM_MAX_PRODUCT_DEPTH = 1 << 20,
    PROGRAM_MAX_STAGES = 4,
    PROGRAM_MAX_SLOTS = 8,                /* of a stage */
    PROGRAM_MAX_STAGED_BYTES = 208 << 10, /* stages and local memory together */
    PROGRAM_NAME_SIZE = 64,
};

struct uop {
    uint8_t op, dtype;
    uint8_t lanes; /* 1 unless the value is a vector */
    uint8_t source_count;
    uint32_t first_source; /* an index into the program's sources */
    int64_t immediate[2];  /* a float constant is the bits of a double */
};
_Static_assert(sizeof(struct uop) == 24, "uops cross the wire as they are");

struct program {
    char name[PROGRAM_NAME_SIZE]; /* letters, digits and '_'; for messages alone */
    uint32_t count, source_count;
    struct uop *uops;
    uint32_t *sources;
};

struct dtype_info {
    const char *name;
    unsigned size;
    enum dtype_kind kind;
};
struct op_info {
    const char *name;
    enum op_form form;
    unsigned fewest_sources, most_sources, immediates;
};
struct layout_info {
    const char *name;
    unsigned threads, lanes[3];
    const char *map[3];
};
extern const struct dtype_info dtype_info[DTYPE_COUNT];
extern const struct op_info op_info[OP_COUNT];
extern const struct layout_info layout_info[LAYOUT_COUNT];

static inline bool dtype_is_float(unsigned dtype) {
    return dtype_info[dtype].kind == KIND_FLOAT;
}
static inline bool dtype_is_integer(unsigned dtype) {
    return dtype_info[dtype].kind == KIND_SIGNED || dtype_info[dtype].kind == KIND_UNSIGNED;
}
static inline const uint32_t *uop_sources(const struct program *program, const struct uop *uop) {
    return program->sources + uop->first_source;
}

/* Builds a program uop by uop. Starts as {0}. */
struct builder {
    struct bytes uops, sources;
    uint32_t count;
};

/* Appends `uop` with its `uop.source_count` sources, and returns its index. */
uint32_t builder_add(struct builder *builder, struct uop uop, const uint32_t *sources);

/* Moves what was built into `program`. Either way the builder is left empty. */
bool builder_finish(struct builder *builder, const char *name, struct program *program,
                    struct error *error);

/* On success the caller owns `program`. */
bool program_parse(const char *text, size_t size, struct program *program, struct error *error);
bool program_decode(struct cursor wire, struct program *program, struct error *error);

void program_encode(const struct program *program, struct bytes *wire);
void program_free(struct program *program);

#endif

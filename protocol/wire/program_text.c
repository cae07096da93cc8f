/* Reads a program's text form: one uop to a line, as in `%5 = add f32 %3 %4`. */
#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/wire/program.h"

#define BLANKS " \t\r"

struct parser {
    struct builder builder;
    struct bytes labels; /* for each label, its uop's index plus one */
    char name[PROGRAM_NAME_SIZE];
    locale_t numbers; /* the host program's locale may have a decimal comma */
    char *word, *rest;
    struct error *error;
};

static void advance(struct parser *parser) {
    parser->word = strtok_r(NULL, BLANKS, &parser->rest);
}

static bool expected(struct parser *parser, const char *what) {
    if (!parser->word) return fail(parser->error, UOPD_INVALID, "%s is missing", what);
    return fail(parser->error, UOPD_INVALID, "expected %s, found \"%.40s\"", what, parser->word);
}

static bool whole_number(const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = *text == '-' ? strtoll(text, &end, 10) : (int64_t)strtoull(text, &end, 10);
    return !errno && end != text && !*end;
}

static bool at_label(const struct parser *parser) {
    return parser->word && parser->word[0] == '%';
}

/* Returns the label's place in the table, which is good until the next call. */
static uint32_t *find_label(struct parser *parser) {
    int64_t label;
    if (!whole_number(parser->word + 1, &label) || label < 0 || label >= PROGRAM_MAX_UOPS) {
        expected(parser, "a label from %0 to %262143");
        return NULL;
    }
    static const uint32_t unset = 0;
    while (parser->labels.size <= (size_t)label * sizeof unset && !parser->labels.failed)
        bytes_append(&parser->labels, &unset, sizeof unset);
    if (!parser->labels.failed) return (uint32_t *)parser->labels.data + label;
    (void)fail_memory(parser->error);
    return NULL;
}

static bool parse_definition(struct parser *parser) {
    uint32_t *label = find_label(parser);
    if (!label) return false;
    if (*label) return fail(parser->error, UOPD_INVALID, "%s is defined twice", parser->word);
    *label = parser->builder.count + 1;
    advance(parser);
    if (!parser->word || strcmp(parser->word, "=") != 0) return expected(parser, "\"=\"");
    advance(parser);
    return true;
}

static bool parse_op(struct parser *parser, struct uop *uop) {
    for (uop->op = 0; parser->word && uop->op < OP_COUNT; uop->op++)
        if (strcmp(parser->word, op_info[uop->op].name) == 0) {
            advance(parser);
            return true;
        }
    return expected(parser, "an op");
}

static bool parse_type(struct parser *parser, struct uop *uop) {
    if (!parser->word || at_label(parser)) return true;
    size_t length = strcspn(parser->word, "x");
    int64_t lanes = 1;
    if (parser->word[length] &&
        (!whole_number(parser->word + length + 1, &lanes) || lanes < 1 || lanes > UINT8_MAX))
        return expected(parser, "a vector such as f32x4");
    uop->lanes = (uint8_t)lanes;
    for (uop->dtype = 0; uop->dtype < DTYPE_COUNT; uop->dtype++) {
        const char *name = dtype_info[uop->dtype].name;
        if (strlen(name) == length && strncmp(parser->word, name, length) == 0) {
            advance(parser);
            return true;
        }
    }
    return expected(parser, "a dtype");
}

static bool parse_sources(struct parser *parser, struct uop *uop, uint32_t *sources) {
    for (; at_label(parser); advance(parser)) {
        uint32_t *label = find_label(parser);
        if (!label) return false;
        if (!*label) return fail(parser->error, UOPD_INVALID, "%s is not defined", parser->word);
        if (uop->source_count == PROGRAM_MAX_LANES) return expected(parser, "no more sources");
        sources[uop->source_count++] = *label - 1;
    }
    return true;
}

static bool parse_immediate(struct parser *parser, const struct uop *uop, int64_t *value) {
    if (!parser->word) /* an access may leave out its offset */
        return uop->op == OP_LOAD || uop->op == OP_STORE || expected(parser, "an operand");
    if (uop->op == OP_WMMA) {
        while (*value < LAYOUT_COUNT && strcmp(parser->word, layout_info[*value].name) != 0)
            ++*value;
        if (*value == LAYOUT_COUNT) return expected(parser, "a matrix layout");
    } else if (uop->op == OP_CONST && dtype_is_float(uop->dtype)) {
        char *end;
        double number = strtod_l(parser->word, &end, parser->numbers);
        if (*end) return expected(parser, "a number");
        memcpy(value, &number, sizeof number);
    } else if (!whole_number(parser->word, value)) {
        return expected(parser, "a whole number");
    }
    advance(parser);
    return true;
}

static bool parse_line(struct parser *parser, char *line) {
    line[strcspn(line, "#")] = '\0';
    parser->word = strtok_r(line, BLANKS, &parser->rest);
    if (!parser->word) return true;
    if (strcmp(parser->word, "program") == 0) {
        advance(parser);
        if (!parser->word) return expected(parser, "a name");
        strncpy(parser->name, parser->word, sizeof parser->name - 1);
        return true;
    }
    if (parser->builder.count == PROGRAM_MAX_UOPS)
        return fail(parser->error, UOPD_LIMIT, "more than %d uops", PROGRAM_MAX_UOPS);
    struct uop uop = {.lanes = 1};
    uint32_t sources[PROGRAM_MAX_LANES];
    if (at_label(parser) && !parse_definition(parser)) return false;
    if (!parse_op(parser, &uop) || !parse_type(parser, &uop) ||
        !parse_sources(parser, &uop, sources))
        return false;
    for (unsigned i = 0; i < op_info[uop.op].immediates; i++)
        if (!parse_immediate(parser, &uop, &uop.immediate[i])) return false;
    if (parser->word) return expected(parser, "the end of the line");
    builder_add(&parser->builder, uop, sources);
    return true;
}

bool program_parse(const char *text, size_t size, struct program *program, struct error *error) {
    if (memchr(text, '\0', size)) return fail(error, UOPD_INVALID, "the text holds a NUL byte");
    struct parser parser = {.name = "unnamed", .error = error};
    parser.numbers = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    char *copy = strndup(text, size), *rest = copy;
    bool ok = (copy && parser.numbers) || fail_memory(error);
    for (unsigned line = 1; ok && rest; line++)
        ok = parse_line(&parser, strsep(&rest, "\n")) || fail_at(error, "line %u", line);
    ok = ok && builder_finish(&parser.builder, parser.name, program, error);
    bytes_free(&parser.builder.uops);
    bytes_free(&parser.builder.sources);
    bytes_free(&parser.labels);
    if (parser.numbers) freelocale(parser.numbers);
    free(copy);
    return ok;
}

/* Reads a batch file's "together": its entries as they run when state lies in a pool. */
#include "protocol/format/reader.h"

json_t *together_unfold(const json_t *document, struct error *error) {
    static const char *const replaced[] = {"entries", "programs"};
    const json_t *together = json_object_get(document, "together");
    json_t *more = json_object_get(together, "buffers");
    if (!fields_only(together, "slots, pages, positions, page_table, buffers, programs, entries",
                     error) ||
        (more && !json_is_array(more) && !fields_expected(more, "an array of buffers", error)))
        return NULL;
    json_t *unfolded = json_copy((json_t *)document), *buffers = json_array();
    json_t *own = json_object_get(document, "buffers");
    int failures = (own ? json_array_extend(buffers, own) : 0) +
                   (more ? json_array_extend(buffers, more) : 0) +
                   json_object_set_new(unfolded, "buffers", buffers);
    for (size_t i = 0; i < COUNT_OF(replaced); i++) {
        json_t *member = json_object_get(together, replaced[i]);
        json_object_del(unfolded, replaced[i]);
        if (member) failures += json_object_set(unfolded, replaced[i], member);
    }
    if (!failures) return unfolded;
    json_decref(unfolded);
    return (void)fail_memory(error), NULL;
}

/* One that is absent counts as 0. */
static bool field_count(const json_t *object, const char *key, uint32_t most, uint32_t *count,
                        struct error *error) {
    int64_t number = 0;
    if (json_object_get(object, key) && !field_integer(object, key, 1, &number, error))
        return false;
    *count = (uint32_t)number;
    return number <= most ||
           fail(error, UOPD_LIMIT, "%s: %ld, but the limit is %u", key, number, most);
}

static bool field_number_of(const struct reader *reader, const json_t *object, const char *key,
                            enum scope scope, uint32_t *number, struct error *error) {
    return reader_look_up(reader, scope, json_object_get(object, key), number, error) ||
           fail_at(error, "%s", key);
}

/* No call names an array that is paged, and so nothing else shows that it is state. */
static bool read_pooled(struct reader *reader, uint32_t pool, struct error *error) {
    struct batch_file *file = reader->file;
    const json_t *object = json_array_get(json_object_get(file->document, "buffers"), pool);
    uint32_t number;
    if (!field_number_of(reader, object, "of", BUFFERS, &number, error)) return false;
    struct file_buffer *buffer = &file->buffers[number - 1];
    if (buffer->pool || (buffer->kind != BUFFER_STORED && buffer->kind != BUFFER_ZEROS))
        return fail(error, UOPD_INVALID, "of: expected stored bytes or zeros with no other pool");
    buffer->pool = pool + 1;
    if (!field_count(object, "lines", UINT32_MAX, &buffer->lines, error)) return false;
    if (buffer->lines) buffer->uses |= USED_BY_WRITER | USED_AS_LEFT;
    return true;
}

bool together_read_pool(struct reader *reader, struct error *error) {
    struct batch_file *file = reader->file;
    const json_t *together = reader->together;
    struct wire_pool *pool = &file->pool;
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == BUFFER_POOL && !read_pooled(reader, i, error))
            return fail_at(error, "buffer \"%s\"", file->buffers[i].array.name);
    return field_count(together, "slots", POOL_MAX_SLOTS, &pool->slots, error) &&
           field_count(together, "pages", POOL_MAX_PAGES, &pool->pages, error) &&
           field_count(together, "positions", POOL_MAX_POSITIONS, &pool->positions, error) &&
           (!pool->pages ||
            field_number_of(reader, together, "page_table", BUFFERS, &pool->page_table, error));
}

static bool read_reach(void *context, const json_t *term, struct error *error) {
    struct reader *reader = context;
    struct wire_reach *reach = &reader->entry->reach;
    uint32_t variable = 0;
    int64_t number = 0;
    if (!(json_is_string(term) ? reader_look_up(reader, INTEGERS, term, &variable, error)
                               : value_as_integer(term, 0, &number, error)))
        return false;
    if (variable && reach->variables >> (variable - 1) & 1)
        return fail(error, UOPD_INVALID, "an integer can count only once");
    reach->variables |= variable ? 1UL << (variable - 1) : 0;
    reach->more += (uint64_t)MIN(number, POOL_MAX_POSITIONS);
    return true;
}

bool together_read_entry(struct reader *reader, const json_t *object, struct error *error) {
    struct file_entry *entry = reader->entry;
    if (!json_object_get(object, "for"))
        return field_each(object, "reach", read_reach, reader, error);
    if (!field_number_of(reader, object, "for", ENTRIES, &entry->solo, error) ||
        !field_count(object, "rows", POOL_MAX_ROWS, &entry->rows, error) ||
        !field_number_of(reader, object, "roster", BUFFERS, &entry->roster, error))
        return false;
    return (entry->rows > 1 && entry->solo <= reader->file->callable_count) ||
           fail(error, UOPD_INVALID, "expected 2 or more rows, for an entry that has one");
}

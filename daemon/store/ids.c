#include "daemon/store/ids.h"

#include <string.h>

static const char *const kind_names[ID_KINDS] = {"buffer", "program", "batch", "attachment"};

void **ids_vacancy(struct ids *ids, enum id_kind kind, uint64_t id, struct error *error) {
    struct bytes *table = &ids->tables[kind];
    if (id == 0 || id >= WIRE_MAX_ID) {
        error_set(error, UOPD_LIMIT, "%s %lu: ids run from 1 to %d", kind_names[kind], id,
                  WIRE_MAX_ID - 1);
        return NULL;
    }
    size_t needed = (id + 1) * sizeof(void *);
    if (needed > table->size) {
        void *room = bytes_reserve(table, needed - table->size);
        table->failed = false; /* what it holds is still good */
        if (!room) return (void)fail_memory(error), NULL;
        memset(room, 0, needed - table->size);
        table->size = needed;
    }
    void **entry = (void **)table->data + id;
    if (*entry) error_set(error, UOPD_INVALID, "%s %lu exists already", kind_names[kind], id);
    return *entry ? NULL : entry;
}

void *ids_find(const struct ids *ids, enum id_kind kind, uint64_t id, struct error *error) {
    void *object = ids_get(ids, kind, id);
    if (!object) error_set(error, UOPD_INVALID, "this session has no %s %lu", kind_names[kind], id);
    return object;
}

void ids_clear(struct ids *ids) {
    for (struct bytes *table = ids->tables; table < ids->tables + ID_KINDS; table++) {
        for (size_t id = 0; id < table->size / sizeof(void *); id++)
            object_release(((void **)table->data)[id]);
        bytes_free(table);
    }
}

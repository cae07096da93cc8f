#include "device/compile/compiler.h"

void unit_of_worker(struct unit *unit) {
    unit->kind = UNIT_WORKER;
    bytes_print(&unit->input, "%s", embedded_worker);
}

void unit_of_program(struct unit *unit, const struct bytes *body, uint64_t name) {
    unit->kind = UNIT_PROGRAM;
    bytes_append(&unit->input, body->data, body->size);
    bytes_print(&unit->input, "RESIDENT_ENTRY(" PROGRAM_SYMBOL ")\n", name);
}

void unit_of_native(struct unit *unit, const struct bytes *body, uint32_t threads) {
    unit->kind = UNIT_NATIVE;
    bytes_print(&unit->input, "#undef WORKGROUP_THREADS\n#define WORKGROUP_THREADS %uU\n", threads);
    bytes_append(&unit->input, body->data, body->size);
    bytes_print(&unit->input, "NATIVE_ENTRY(" NATIVE_SYMBOL ")\n");
}

void unit_of_table(struct unit *unit, const uint64_t *names, size_t count) {
    struct bytes *source = &unit->input;
    unit->kind = UNIT_TABLE;
    for (size_t i = 0; i < count; i++)
        if (names[i])
            bytes_print(source, "LIGHT_CALL EXPORT u32 " PROGRAM_SYMBOL "(PROGRAM_PARAMETERS);\n",
                        names[i]);
    bytes_print(source,
                "#ifdef CALL_BY_TABLE\nextern \"C\" {\n__constant__ program_entry entries[] = {\n");
    for (size_t i = 0; i < count; i++)
        if (names[i])
            bytes_print(source, PROGRAM_SYMBOL ",\n", names[i]);
        else
            bytes_print(source, "0,\n");
    bytes_print(source, "0};\n}\n#else\nEXPORT u32 run_compiled(PROGRAM_PARAMETERS) {\n"
                        "assume_local(item);\nswitch ((u32)item->code) {\n");
    for (size_t i = 0; i < count; i++)
        if (names[i])
            bytes_print(source, "case %zu: return " PROGRAM_SYMBOL "(PROGRAM_ARGUMENTS);\n", i,
                        names[i]);
    bytes_print(source, "}\nreturn 0;\n}\n#endif\n");
}

void unit_add_object(struct unit *unit, const struct bytes *object) {
    static const char padding[8];
    uint64_t size = object->size;
    unit->kind = UNIT_LINK;
    bytes_append(&unit->input, &size, sizeof size);
    bytes_append(&unit->input, object->data, size);
    bytes_append(&unit->input, padding, ROUND_UP(size, 8) - size);
}

void unit_free(struct unit *unit) {
    bytes_free(&unit->input);
    bytes_free(&unit->output);
}

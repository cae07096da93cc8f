#include "device/drivers/figures.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The number that follows `label`, and any colon, on the first line of a file that has it. */
static double number_after(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    char line[256];
    double number = 0;
    while (file && !number && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        const char *rest = line + strlen(label);
        number = strtod(rest + strspn(rest, " \t:"), NULL);
    }
    if (file) fclose(file);
    return number;
}

/* A virtual machine has no cpufreq, but neither does the clock that it reports ever change. */
static uint64_t host_cycles_per_second(void) {
    double kilohertz = number_after("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq", "");
    return (uint64_t)(kilohertz ? kilohertz * 1e3 : number_after("/proc/cpuinfo", "cpu MHz") * 1e6);
}

static uint64_t host_float_lanes(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx")) return 8;
#endif
    return 4;
}

struct figures figures_of_host(uint32_t cores) {
    enum { VECTOR_PIPES = 2 };
    long cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    return (struct figures){.units = cores,
                            .cycles_per_second = host_cycles_per_second(),
                            .cache_bytes = (uint64_t)MAX(cache_bytes, 0),
                            .vector_multiply_adds = VECTOR_PIPES * host_float_lanes()};
}

static json_t *describe_forms(const struct matrix_form *form) {
    json_t *rows = json_array();
    for (; form->in != DTYPE_VOID; form++) {
        json_t *row = json_pack("[sss]", layout_info[form->layout].name, dtype_info[form->in].name,
                                dtype_info[form->out].name);
        if (json_array_append_new(rows, row) != 0) return json_decref(rows), NULL;
    }
    return rows;
}

#define FIGURE_FORMAT(name) "sI "
#define FIGURE_PAIR(name) #name, (json_int_t)figures->name,

json_t *figures_describe(const struct figures *figures, const struct target *target) {
    return json_pack("{" FIGURES(FIGURE_FORMAT) "si si si so}", FIGURES(FIGURE_PAIR) "threads",
                     target->threads, "local_bytes", target->local_bytes, "staging_bytes",
                     target->staging_bytes, "matrix_forms", describe_forms(target->forms));
}

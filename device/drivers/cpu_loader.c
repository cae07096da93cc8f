#include "device/drivers/cpu_loader.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __aarch64__
enum { RELATIVE = R_AARCH64_RELATIVE, DATA = R_AARCH64_GLOB_DAT, CALL = R_AARCH64_JUMP_SLOT };
#else
enum { RELATIVE = R_X86_64_RELATIVE, DATA = R_X86_64_GLOB_DAT, CALL = R_X86_64_JUMP_SLOT };
#endif

struct object {
    const char *file;
    const Elf64_Shdr *sections, *sections_end;
    const Elf64_Sym *symbols, *symbols_end;
    const char *names;
    size_t size; /* in memory */
    char *base;
};

#define EACH_SECTION(section, object)                                                              \
    for (const Elf64_Shdr *section = (object)->sections; (section) < (object)->sections_end;       \
         (section)++)

static bool read_object(const struct bytes *image, struct object *object) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image->data;
    if (image->size < sizeof *header || header->e_shoff > image->size ||
        header->e_shnum > (image->size - header->e_shoff) / sizeof(Elf64_Shdr))
        return false;
    object->file = image->data;
    object->sections = (const Elf64_Shdr *)(object->file + header->e_shoff);
    object->sections_end = object->sections + header->e_shnum;
    EACH_SECTION (section, object) {
        if (!(section->sh_flags & SHF_ALLOC)) continue;
        if (section->sh_type != SHT_NOBITS && section->sh_offset + section->sh_size > image->size)
            return false;
        object->size = MAX(object->size, section->sh_addr + section->sh_size);
        if (section->sh_type != SHT_DYNSYM) continue;
        object->symbols = (const Elf64_Sym *)(object->file + section->sh_offset);
        object->symbols_end = object->symbols + section->sh_size / sizeof(Elf64_Sym);
        object->names = object->file + object->sections[section->sh_link].sh_offset;
    }
    return object->symbols != NULL;
}

/* A program may call the C library, for memcpy and the like. */
static void *address_of(const struct object *object, const Elf64_Sym *symbol) {
    return symbol->st_shndx == SHN_UNDEF ? dlsym(RTLD_DEFAULT, object->names + symbol->st_name)
                                         : object->base + symbol->st_value;
}

static bool relocate(const struct object *object, const Elf64_Shdr *section, struct error *error) {
    const Elf64_Rela *entries = (const Elf64_Rela *)(object->file + section->sh_offset);
    for (size_t i = 0; i < section->sh_size / sizeof *entries; i++) {
        const Elf64_Sym *symbol = &object->symbols[ELF64_R_SYM(entries[i].r_info)];
        uint32_t type = ELF64_R_TYPE(entries[i].r_info);
        if (type != RELATIVE && type != DATA && type != CALL)
            return fail(error, UOPD_DEVICE, "it has a relocation of type %u", type);
        char *target = type == RELATIVE ? object->base : address_of(object, symbol);
        if (!target)
            return fail(error, UOPD_DEVICE, "it needs %s", object->names + symbol->st_name);
        target += entries[i].r_addend;
        memcpy(object->base + entries[i].r_offset, (const void *)&target, sizeof target);
    }
    return true;
}

static bool fill(const struct object *object, struct error *error) {
    EACH_SECTION (section, object)
        if (section->sh_flags & SHF_ALLOC && section->sh_type != SHT_NOBITS)
            memcpy(object->base + section->sh_addr, object->file + section->sh_offset,
                   section->sh_size);
    EACH_SECTION (section, object)
        if (section->sh_type == SHT_RELA && !relocate(object, section, error)) return false;
    __builtin___clear_cache(object->base, object->base + object->size);
    return mprotect(object->base, object->size, PROT_READ | PROT_EXEC) == 0 ||
           fail(error, UOPD_DEVICE, "%s", strerror(errno));
}

static void *find(const struct object *object, const char *name) {
    for (const Elf64_Sym *symbol = object->symbols; symbol < object->symbols_end; symbol++)
        if (strcmp(object->names + symbol->st_name, name) == 0) return address_of(object, symbol);
    return NULL;
}

bool cpu_load(struct device *device, const struct bytes *image, const char *function,
              struct module *module, struct error *error) {
    struct object object = {0};
    *module = (struct module){0};
    if (!read_object(image, &object))
        return fail(error, UOPD_DEVICE, "cannot load compiled code: it is no whole library");
    object.base =
        mmap(NULL, object.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (object.base == MAP_FAILED)
        return fail(error, UOPD_DEVICE, "cannot hold compiled code: %s", strerror(errno));
    *module = (struct module){object.base, find(&object, function), object.size};
    if ((module->function || fail(error, UOPD_DEVICE, "it lacks %s", function)) &&
        fill(&object, error))
        return true;
    cpu_unload(device, module);
    return fail_at(error, "cannot load compiled code");
}

void cpu_unload(struct device *device, struct module *module) {
    (void)device;
    munmap(module->handle, module->size);
    *module = (struct module){0};
}

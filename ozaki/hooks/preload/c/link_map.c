#include "link_map.h"

#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MOST_OBJECTS = 1 << 16, LONGEST_NAME = 64, HIDDEN_VERSION = 0x8000 };

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

// This part of glibc's private record of an object has kept its form since release 2.1, but not its place.
struct layout {
    uintptr_t segments, entry;
    uint16_t segment_count, dynamic_count;
    uintptr_t scope;  // It lists the object and all that it needs, if it is the program or was opened by name.
    uint32_t scope_length;
};

static int objects_at_start = MOST_OBJECTS;

// Another thread may be unloading the memory, so the kernel copies it, and a bad address is only an error.
static bool peek(void *target, uintptr_t source, size_t size) {
    const struct iovec ours = {target, size}, theirs = {(void *)source, size};
    const long copied = syscall(SYS_process_vm_readv, syscall(SYS_gettid), &ours, 1, &theirs, 1, 0);
    if (copied >= 0 || errno == EFAULT) return copied == (long)size;
    if (source) memcpy(target, (const void *)source, size);  // A sandbox forbids that system call.
    return source;
}
#define PEEK(variable, source) peek(&(variable), (source), sizeof(variable))

static bool read_object(uintptr_t map, struct object *object) {
    struct link_map record;
    if (!map || !PEEK(record, map)) return false;
    *object = (struct object){map, record.l_addr, (uintptr_t)record.l_ld, (uintptr_t)record.l_next, object->number};
    return true;
}

bool next_object(struct object *object) {
    object->number += object->map != 0;
    return object->number < MOST_OBJECTS && read_object(object->map ? object->next : (uintptr_t)_r_debug.r_map, object);
}

__attribute__((constructor)) static void count_objects(void) {
    int count = 0;
    for (const struct link_map *record = _r_debug.r_map; record; record = record->l_next) count++;
    objects_at_start = count;
}

bool is_loaded(void *handle) {
    struct object object = {0};
    while (next_object(&object))
        if (object.map == (uintptr_t)handle) return true;
    return false;
}

bool was_loaded_at_start(const struct object *object) { return object->number < objects_at_start; }

// Finds where `struct layout` lies by looking for our own segments in our own record.
static size_t layout_offset(void) {
    static _Atomic size_t known;
    if (known) return known;
    struct object own = {0};
    while (next_object(&own) && own.dynamic != (uintptr_t)_DYNAMIC) {}
    struct layout layout;
    for (size_t offset = sizeof(struct link_map); offset < 2048 && PEEK(layout, own.map + offset); offset += 8)
        if (layout.segments == (uintptr_t)&__ehdr_start + __ehdr_start.e_phoff &&
            layout.segment_count == __ehdr_start.e_phnum)
            return known = offset;
    return 0;
}

static bool read_layout(const struct object *object, struct layout *layout) {
    return layout_offset() && PEEK(*layout, object->map + layout_offset());
}

bool object_at(const void *address, struct object *found, uintptr_t *start, uintptr_t *end) {
    struct layout layout;
    ElfW(Phdr) segment;
    for (*found = (struct object){0}; next_object(found);) {
        if ((uintptr_t)address < found->base || !read_layout(found, &layout)) continue;
        for (size_t index = 0; index < layout.segment_count; index++) {
            if (!PEEK(segment, layout.segments + index * sizeof segment)) break;
            const uintptr_t first = found->base + segment.p_vaddr;
            if (segment.p_type != PT_LOAD || (uintptr_t)address - first >= segment.p_memsz) continue;
            *start = first, *end = first + segment.p_memsz;
            return true;
        }
    }
    return false;
}

struct tables { uintptr_t symbols, names, versions, gnu_hash, old_hash; };

static struct tables read_tables(const struct object *object) {
    struct tables tables = {0};
    ElfW(Dyn) entry;
    for (uintptr_t at = object->dynamic; at && PEEK(entry, at) && entry.d_tag != DT_NULL; at += sizeof entry) {
        // The loader adds the base to most objects' entries, but cannot where they are read-only.
        const uintptr_t address = entry.d_un.d_ptr + (entry.d_un.d_ptr < object->base ? object->base : 0);
        switch (entry.d_tag) {
        case DT_SYMTAB: tables.symbols = address; break;
        case DT_STRTAB: tables.names = address; break;
        case DT_VERSYM: tables.versions = address; break;
        case DT_GNU_HASH: tables.gnu_hash = address; break;
        case DT_HASH: tables.old_hash = address; break;
        }
    }
    return tables;
}

// Returns whether the table's entry at this index is the default definition of the name.
static bool defines(const struct tables *tables, uint32_t index, const char *name, ElfW(Sym) *symbol) {
    char found[LONGEST_NAME];
    const size_t size = strlen(name) + 1;
    uint16_t version = 0;
    if (size > sizeof found || !PEEK(*symbol, tables->symbols + index * sizeof *symbol)) return false;
    if (symbol->st_shndx == SHN_UNDEF || !peek(found, tables->names + symbol->st_name, size)) return false;
    if (tables->versions && !PEEK(version, tables->versions + index * sizeof version)) return false;
    return !memcmp(found, name, size) && !(version & HIDDEN_VERSION);
}

static bool find_by_gnu_hash(const struct tables *tables, const char *name, ElfW(Sym) *symbol) {
    struct { uint32_t buckets, first_symbol, filter_words, filter_shift; } header;
    uint32_t hash = 5381, index, stored = 0;
    for (const char *letter = name; *letter; letter++) hash = hash * 33 + (unsigned char)*letter;
    if (!PEEK(header, tables->gnu_hash) || !header.buckets) return false;
    const uintptr_t buckets = tables->gnu_hash + sizeof header + header.filter_words * sizeof(ElfW(Addr));
    const uintptr_t chains = buckets + 4 * (uintptr_t)header.buckets;
    if (!PEEK(index, buckets + 4 * (uintptr_t)(hash % header.buckets)) || !index) return false;
    // The lowest bit of a stored hash marks the end of its chain.
    for (; !(stored & 1) && PEEK(stored, chains + 4 * (uintptr_t)(index - header.first_symbol)); index++)
        if ((stored | 1) == (hash | 1) && defines(tables, index, name, symbol)) return true;
    return false;
}

static bool find_by_old_hash(const struct tables *tables, const char *name, ElfW(Sym) *symbol) {
    struct { uint32_t buckets, chains; } header;
    uint32_t hash = 0, index;
    for (const char *letter = name; *letter; letter++) {
        hash = (hash << 4) + (unsigned char)*letter;
        hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
    }
    if (!PEEK(header, tables->old_hash) || !header.buckets) return false;
    const uintptr_t buckets = tables->old_hash + sizeof header;
    uintptr_t link = buckets + 4 * (uintptr_t)(hash % header.buckets);
    for (uint32_t steps = 0; steps < header.chains && PEEK(index, link) && index; steps++) {
        if (defines(tables, index, name, symbol)) return true;
        link = buckets + 4 * ((uintptr_t)header.buckets + index);
    }
    return false;
}

static bool find_symbol(const struct tables *tables, const char *name, ElfW(Sym) *symbol) {
    if (tables->gnu_hash) return find_by_gnu_hash(tables, name, symbol);
    return tables->old_hash && find_by_old_hash(tables, name, symbol);
}

void *symbol_in(const struct object *object, const char *name) {
    const struct tables tables = read_tables(object);
    ElfW(Sym) symbol, mark;
    if (!find_symbol(&tables, name, &symbol) || find_symbol(&tables, "ozaki_set_inside", &mark)) return NULL;
    void *address = (void *)(object->base + symbol.st_value);
    return ELF64_ST_TYPE(symbol.st_info) == STT_GNU_IFUNC ? ((void *(*)(void))address)() : address;
}

// Returns the place of an object in a scope, or the scope's length if it is not there.
static uint32_t place_in(const struct layout *layout, uintptr_t map, uintptr_t dynamic) {
    struct object member = {0};
    uint32_t place = 0;
    for (uintptr_t listed; place < layout->scope_length && PEEK(listed, layout->scope + place * sizeof listed); place++)
        if (listed == map || (dynamic && read_object(listed, &member) && member.dynamic == dynamic)) return place;
    return layout->scope_length;
}

static void *symbol_in_scope(const struct layout *layout, uint32_t first, const char *name, struct object *definer) {
    uintptr_t listed;
    for (uint32_t place = first; place < layout->scope_length && place < MOST_OBJECTS; place++) {
        if (!PEEK(listed, layout->scope + place * sizeof listed) || !read_object(listed, definer)) break;
        void *found = symbol_in(definer, name);
        if (!found) continue;
        for (*definer = (struct object){0}; next_object(definer);)  // This finds its number.
            if (definer->map == listed) return found;
    }
    return NULL;
}

void *global_symbol(const char *name, struct object *definer) {
    struct object program = {0};
    struct layout layout;
    if (!next_object(&program) || !read_layout(&program, &layout)) return NULL;
    const uint32_t ours = place_in(&layout, 0, (uintptr_t)_DYNAMIC);
    return symbol_in_scope(&layout, ours < layout.scope_length ? ours + 1 : 0, name, definer);
}

void *local_symbol(const struct object *caller, const char *name, struct object *definer) {
    struct layout layout;
    for (struct object opened = {0}; next_object(&opened);) {
        if (!opened.number || !read_layout(&opened, &layout)) continue;
        if (place_in(&layout, caller->map, 0) == layout.scope_length) continue;
        void *found = symbol_in_scope(&layout, 0, name, definer);
        if (found) return found;
    }
    return NULL;
}

void *any_symbol(const char *name, struct object *definer) {
    void *found = NULL;
    for (*definer = (struct object){0}; !found && next_object(definer);) found = symbol_in(definer, name);
    return found;
}

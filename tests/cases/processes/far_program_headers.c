// Program headers may be anywhere in a file: the program's beyond its first page, and a library's
// where nothing maps them. Given a path, this program writes a copy of itself with its own moved.
// library: module.so -DLIBRARY
// edit: ./program moved && mv moved program
#include "case.h"
#include <dlfcn.h>
#include <elf.h>

#ifdef LIBRARY
long sum(struct node *node)
{
    long total = 0;
    for (; node; node = node->next)
        total += node->value;
    return total;
}
#else
extern const char __ehdr_start[];
// In a read-only segment, where a file offset equals the distance from the ELF header.
static const Elf64_Phdr room[32] = {{.p_type = PT_NOTE}};

// An offset of 0 stands for the end of the file.
static void copy_with_headers_at(const char *from, const char *to, size_t offset)
{
    static _Alignas(Elf64_Ehdr) char file[1 << 20];
    size_t size = read(open(from, O_RDONLY), file, sizeof file);
    Elf64_Ehdr *header = (Elf64_Ehdr *)file;
    if (offset == 0)
        offset = (size + 8191) & -4096, size = offset + sizeof room;
    Elf64_Phdr *moved = memcpy(file + offset, file + header->e_phoff, header->e_phnum * sizeof *room);
    if (moved->p_type == PT_PHDR)
        moved->p_paddr = moved->p_vaddr += offset - header->e_phoff, moved->p_offset = offset;
    header->e_phoff = offset;
    int copy = creat(to, 0700);
    CHECK(offset >= 4096 && write(copy, file, size) == size && close(copy) == 0);
}

int main(int count, char **words)
{
    if (count > 1)
        return copy_with_headers_at("/proc/self/exe", words[1], (size_t)room - (size_t)__ehdr_start), 0;
    build(NULL);
    copy_with_headers_at("module.so", "far.so", 0);
    long (*sum)(struct node *) = dlsym(dlopen("./far.so", RTLD_NOW), "sum");
    printf("%ld\n", sum(nodes[0]));
    report("end");
}
#endif

/* Runs kernel launches for tests/support/neon, in a process that qemu emulates.
 *
 * A launch arrives on stdin: a header, the argument words, and each region of memory with its
 * address. The regions go back on stdout once every task has run. All else is unmapped, so a kernel
 * that strays beyond its tensors' pages crashes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef void (*Kernel)(void *arguments, int64_t task, void *scratch);
struct Header { Kernel entry, commit; int64_t tasks, scratch_bytes, argument_bytes, regions; };
struct Region { char *start; size_t size; };

static void receive(void *to, size_t size) {
    if (size && fread(to, size, 1, stdin) != 1) exit(0);
}

int main(void) {
    for (;;) {
        struct Header header;
        receive(&header, sizeof header);
        void *arguments = malloc(header.argument_bytes);
        void *scratch = aligned_alloc(64, header.scratch_bytes + 64);
        struct Region *regions = malloc(header.regions * sizeof *regions), *region;
        receive(arguments, header.argument_bytes);
        for (region = regions; region < regions + header.regions; region++) {
            receive(region, sizeof *region);
            int flags = MAP_PRIVATE | MAP_ANONYMOUS;
            if (mmap(region->start, region->size, PROT_READ | PROT_WRITE, flags, -1, 0) != region->start)
                return 1;
            receive(region->start, region->size);
        }
        memset(scratch, 0xFF, header.scratch_bytes); /* NaNs */
        for (int64_t task = 0; task < header.tasks; task++) {
            header.entry(arguments, task, scratch);
            if (header.commit) header.commit(arguments, task, scratch);
        }
        for (region = regions; region < regions + header.regions; region++) {
            fwrite(region->start, region->size, 1, stdout);
            munmap(region->start, region->size);
        }
        fflush(stdout);
        free(arguments), free(scratch), free(regions);
    }
}

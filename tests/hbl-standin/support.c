/* Error conventions, memory and number allocation. */
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

int fail(int error) {
    return errno = error;
}

void *fail_null(int error) {
    errno = error;
    return NULL;
}

int fail_minus_one(int error) {
    errno = error;
    return -1;
}

void copy_whole(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++)
        ((volatile char *)to)[i] = ((const volatile char *)from)[i];
}

/* Tests order their failures, so a real lack of memory ends the process. */
void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

void *map(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return memory;
}

size_t page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* Takes the lowest free number from `first` to `last`, or returns -1. */
int take_number(uint64_t *taken, unsigned first, unsigned last) {
    for (unsigned n = first; n <= last; n++) {
        uint64_t bit = UINT64_C(1) << n % 64;
        if (!(taken[n / 64] & bit)) {
            taken[n / 64] |= bit;
            return (int)n;
        }
    }
    return -1;
}

void release_number(uint64_t *taken, unsigned number) {
    taken[number / 64] &= ~(UINT64_C(1) << number % 64);
}

void *new_child(struct context *context, size_t size) {
    context->children++;
    context->device->live_objects++;
    return allocate(size);
}

void free_child(struct context *context, void *child) {
    context->children--;
    context->device->live_objects--;
    free(child);
}

/* Memory that lasts for one call. */
#include "native.h"

#define ALIGNMENT 32

void scratch_open(Scratch *scratch) {
    scratch->used = 0;
    scratch->heap = NULL;
}

void *scratch_take(Scratch *scratch, Size count, Size item) {
    Size size;
    if (__builtin_mul_overflow(count, item, &size) || size < 0 || size > PTRDIFF_MAX / 2)
        return NULL;
    if (size <= SCRATCH_ON_STACK - scratch->used) {
        uint8_t *piece = scratch->stack + scratch->used;
        scratch->used += round_up(size, ALIGNMENT);
        return piece;
    }
    void *block;
    if (posix_memalign(&block, ALIGNMENT, (size_t)size + ALIGNMENT))
        return NULL;
    *(void **)block = scratch->heap;
    scratch->heap = block;
    return (uint8_t *)block + ALIGNMENT;
}

void scratch_close(Scratch *scratch) {
    while (scratch->heap) {
        void *block = scratch->heap;
        scratch->heap = *(void **)block;
        free(block);
    }
}

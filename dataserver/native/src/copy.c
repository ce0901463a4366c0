/* Copies between images of any strides: every crop, flip and change of layout comes here. */
#include "native.h"

#define SHORT_ROW 8 /* bytes; below this it is faster to run down the columns */

/* Two overlapping moves of fixed size, which for short rows beat a call to memcpy. */
INLINE void copy_ends(const uint8_t *from, uint8_t *to, Size size, Size end) {
    memcpy(to, from, end);
    memcpy(to + size - end, from + size - end, end);
}

static void copy_rows(const Image source, const Image target, Size size) {
    for (Size c = 0; c < target.channels; c++) {
        for (Size y = 0; y < target.height; y++) {
            const uint8_t *from = source.at + c * source.dc + y * source.dy;
            uint8_t *to = target.at + c * target.dc + y * target.dy;
            if (size > 64)
                memcpy(to, from, size);
            else if (size > 32)
                copy_ends(from, to, size, 32);
            else if (size >= 16)
                copy_ends(from, to, size, 16);
            else
                copy_ends(from, to, size, 8);
        }
    }
}

INLINE void mirror_eight(const uint8_t *from, uint8_t *to, Size x) {
    uint64_t bytes;
    memcpy(&bytes, from - x - 7, 8);
    bytes = __builtin_bswap64(bytes);
    memcpy(to + x, &bytes, 8);
}

static void mirror_rows(const Image source, const Image target) {
    for (Size c = 0; c < target.channels; c++) {
        for (Size y = 0; y < target.height; y++) {
            const uint8_t *from = source.at + c * source.dc + y * source.dy;
            uint8_t *to = target.at + c * target.dc + y * target.dy;
            for (Size x = 0; x < target.width - 8; x += 8)
                mirror_eight(from, to, x);
            mirror_eight(from, to, target.width - 8);
        }
    }
}

static void fill_rows(const Image source, const Image target) {
    for (Size c = 0; c < target.channels; c++)
        for (Size y = 0; y < target.height; y++)
            memset(target.at + c * target.dc + y * target.dy,
                   source.at[c * source.dc + y * source.dy], target.width);
}

INLINE void copy_items(const Image source, const Image target, Size item) {
    for (Size y = 0; y < target.height; y++) {
        for (Size c = 0; c < target.channels; c++) {
            const uint8_t *from = source.at + c * source.dc + y * source.dy;
            uint8_t *to = target.at + c * target.dc + y * target.dy;
#pragma GCC unroll 4
            for (Size x = 0; x < target.width; x++)
                memcpy(to + x * target.dx, from + x * source.dx, item);
        }
    }
}

static Image transposed(Image image) {
    return (Image){image.at, image.width, image.height, image.channels,
                   image.dx, image.dy,    image.dc};
}

static void copy_any(Image source, Image target, Size item) {
    if (target.width < SHORT_ROW && target.height > target.width) {
        source = transposed(source);
        target = transposed(target);
    }
    switch (item) {
    case 1: copy_items(source, target, 1); break;
    case 2: copy_items(source, target, 2); break;
    case 3: copy_items(source, target, 3); break;
    case 4: copy_items(source, target, 4); break;
    case 8: copy_items(source, target, 8); break;
    case 12: copy_items(source, target, 12); break;
    default: copy_items(source, target, item);
    }
}

void copy_image(Image source, Image target, Size item) {
    if (target.dx < 0) {
        reverse_columns(&source);
        reverse_columns(&target);
    }
    if (target.dc < 0) {
        reverse_channels(&source);
        reverse_channels(&target);
    }
#if HAVE_AVX2
    if (use_avx2 && item == 1 && copy_bytes_avx2(&source, &target))
        return;
#endif
    if (source.dc == item && target.dc == item) { /* a whole pixel moves as one item */
        item *= target.channels;
        source.channels = target.channels = 1;
    }
    bool packed = target.dx == item && target.width * item >= SHORT_ROW;
    if (packed && source.dx == item)
        copy_rows(source, target, target.width * item);
    else if (packed && item == 1 && source.dx == -1)
        mirror_rows(source, target);
    else if (packed && item == 1 && source.dx == 0)
        fill_rows(source, target);
    else
        copy_any(source, target, item);
}

/* Turns pixels into floating-point levels, a line at a time. Arrays may be unaligned. */
#include "native.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

static bool rows_adjoin(const Image *image) {
    return image->dy == image->width * image->dx && magnitude(image->dx) < magnitude(image->dc);
}

static void join_rows(Image *image) {
    image->width *= image->height;
    image->height = 1;
}

static bool channels_adjoin(const Image *image) {
    return image->dx == image->channels * image->dc;
}

static void join_channels(Image *image) {
    image->width *= image->channels;
    image->channels = 1;
    image->dx = image->dc;
}

INLINE uint8_t *line_of(const Image *image, Size y, Size c) {
    return image->at + y * image->dy + c * image->dc;
}

INLINE void look_up_line(const uint8_t *restrict from, Size from_step,
                         const uint8_t *restrict levels, uint8_t *restrict to, Size to_step,
                         Size count, Size item) {
#pragma GCC unroll 8
    for (Size x = 0; x < count; x++)
        memcpy(to + x * to_step, levels + from[x * from_step] * item, item);
}

INLINE void look_up_image(const Image source, const uint8_t *table, const Image target, Size item) {
    for (Size y = 0; y < target.height; y++) {
        for (Size c = 0; c < target.channels; c++) {
            const uint8_t *from = line_of(&source, y, c), *levels = table + c * 256 * item;
            uint8_t *to = line_of(&target, y, c);
            if (source.dx == 1 && target.dx == item)
                look_up_line(from, 1, levels, to, item, target.width, item);
            else if (source.dx == 3 && target.dx == 3 * item)
                look_up_line(from, 3, levels, to, 3 * item, target.width, item);
            else
                look_up_line(from, source.dx, levels, to, target.dx, target.width, item);
        }
    }
}

void look_up(const Batch *source, const uint8_t *table, const Batch *target) {
    for (Size i = 0; i < target->count; i++) {
        Image from = image_of(source, i), to = image_of(target, i);
        if (rows_adjoin(&from) && rows_adjoin(&to)) {
            join_rows(&from);
            join_rows(&to);
        }
        if (target->item == 2)
            look_up_image(from, table, to, 2);
        else
            look_up_image(from, table, to, 4);
    }
}

INLINE float float_at(const uint8_t *at) {
    float value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE void subtract_line(const uint8_t *from, Size from_step, const uint8_t *mean, Size mean_step,
                          float scale, uint8_t *restrict to, Size to_step, Size count, Size item) {
    for (Size x = 0; x < count; x++) {
        float value = item == 1 ? from[x * from_step] : float_at(from + x * from_step);
        value = (value - float_at(mean + x * mean_step)) * scale;
        memcpy(to + x * to_step, &value, sizeof value);
    }
}

/* A line of at least 8 bytes into adjoining floats. `step` is 1 or -1, for the source and, unless
 * it is `constant`, for the mean. */
typedef void (*ByteLine)(const uint8_t *from, Size step, const uint8_t *mean, bool constant,
                         float scale, uint8_t *to, Size count);

#if HAVE_AVX2
AVX2 static void subtract_bytes_avx2(const uint8_t *from, Size step, const uint8_t *mean,
                                     bool constant, float scale, uint8_t *to, Size count) {
    const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
    const __m256 factor = _mm256_set1_ps(scale), level = _mm256_set1_ps(float_at(mean));
    for (Size next = 0; next < count; next += 8) {
        Size x = next + 8 > count ? count - 8 : next, lowest = step > 0 ? x : -x - 7;
        __m128i bytes = _mm_loadl_epi64((const __m128i_u *)(from + lowest));
        __m256 less = constant ? level : _mm256_loadu_ps((const void *)(mean + 4 * lowest));
        __m256 values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
        values = _mm256_mul_ps(_mm256_sub_ps(values, less), factor);
        if (step < 0)
            values = _mm256_permutevar8x32_ps(values, backwards);
        _mm256_storeu_ps((void *)(to + 4 * x), values);
    }
}
#endif

/* Constant steps let the compiler vectorise the common layouts. */
INLINE void subtract_image(const Image source, const Image mean, float scale, const Image target,
                           Size item, ByteLine quick) {
    bool packed = source.dx == item && target.dx == 4;
    if (magnitude(source.dx) != 1 || target.dx != 4 || target.width < 8 ||
        (mean.dx && mean.dx != 4 * source.dx))
        quick = NULL;
    /* In the order of the target's memory, which the CPU can fetch ahead. */
    bool planar = magnitude(target.dc) > magnitude(target.dy);
    Size outer = planar ? target.channels : target.height;
    Size inner = planar ? target.height : target.channels;
    for (Size i = 0; i < outer; i++) {
        for (Size k = 0; k < inner; k++) {
            Size y = planar ? k : i, c = planar ? i : k;
            const uint8_t *from = line_of(&source, y, c), *less = line_of(&mean, y, c);
            uint8_t *to = line_of(&target, y, c);
            if (quick)
                quick(from, source.dx, less, !mean.dx, scale, to, target.width);
            else if (packed && mean.dx == 4)
                subtract_line(from, item, less, 4, scale, to, 4, target.width, item);
            else if (packed && mean.dx == 0)
                subtract_line(from, item, less, 0, scale, to, 4, target.width, item);
            else if (source.dx == -item && mean.dx == -4 && target.dx == 4)
                subtract_line(from, -item, less, -4, scale, to, 4, target.width, item);
            else
                subtract_line(from, source.dx, less, mean.dx, scale, to, target.dx, target.width,
                              item);
        }
    }
}

INLINE void subtract_batch(const Batch *source, const Batch *mean, float scale,
                           const Batch *target, ByteLine quick) {
    for (Size i = 0; i < target->count; i++) {
        Image all[3] = {image_of(source, i), image_of(mean, i), image_of(target, i)};
        bool backwards = all[2].dx < 0, channels = true, rows = true;
        for (int k = 0; k < 3; k++) {
            if (backwards)
                reverse_columns(&all[k]);
            channels &= channels_adjoin(&all[k]);
            rows &= rows_adjoin(&all[k]);
        }
        for (int k = 0; k < 3; k++) {
            if (channels)
                join_channels(&all[k]);
            else if (rows)
                join_rows(&all[k]);
        }
        if (source->item == 1)
            subtract_image(all[0], all[1], scale, all[2], 1, quick);
        else
            subtract_image(all[0], all[1], scale, all[2], 4, NULL);
    }
}

static void subtract_plain(const Batch *source, const Batch *mean, float scale,
                           const Batch *target) {
    subtract_batch(source, mean, scale, target, NULL);
}

#if HAVE_AVX2
AVX2 static void subtract_avx2(const Batch *source, const Batch *mean, float scale,
                               const Batch *target) {
    subtract_batch(source, mean, scale, target, subtract_bytes_avx2);
}
#endif

void subtract_scale(const Batch *source, const Batch *mean, float scale, const Batch *target) {
    BEST(subtract)(source, mean, scale, target);
}

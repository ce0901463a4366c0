/* Byte shuffles for the common changes of layout. A row's last step overlaps the one before it,
 * so nothing outside the row is read or written. */
#include "native.h"

#if HAVE_AVX2
#include <immintrin.h>

#define ROWS_AHEAD 4 /* a crop's rows lie apart, so the CPU does not fetch them early itself */

/* Sixteen three-channel pixels fill three vectors, either as planes or interleaved.
 * SPLIT[c][v] picks channel c out of vector v; MERGE[v][c] puts plane c into vector v. */
#define SIXTEEN(f, a, b)                                                                       \
    {f(a, b, 0), f(a, b, 1), f(a, b, 2),  f(a, b, 3),  f(a, b, 4),  f(a, b, 5),  f(a, b, 6),   \
     f(a, b, 7), f(a, b, 8), f(a, b, 9),  f(a, b, 10), f(a, b, 11), f(a, b, 12), f(a, b, 13),  \
     f(a, b, 14), f(a, b, 15)}
#define THREE(f, a) {SIXTEEN(f, a, 0), SIXTEEN(f, a, 1), SIXTEEN(f, a, 2)}
#define PICK(c, v, i) ((3 * i + c) / 16 == v ? (3 * i + c) % 16 : -1)
#define PUT(v, c, i) ((16 * v + i) % 3 == c ? (16 * v + i) / 3 : -1)
static const int8_t SPLIT[3][3][16] = {THREE(PICK, 0), THREE(PICK, 1), THREE(PICK, 2)};
static const int8_t MERGE[3][3][16] = {THREE(PUT, 0), THREE(PUT, 1), THREE(PUT, 2)};

AVX2 INLINE __m128i load(const void *from) { return _mm_loadu_si128(from); }

AVX2 INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load(low)), load(high), 1);
}

AVX2 INLINE void store_halves(uint8_t *low, uint8_t *high, __m256i bytes) {
    _mm_storeu_si128((void *)low, _mm256_castsi256_si128(bytes));
    _mm_storeu_si128((void *)high, _mm256_extracti128_si256(bytes, 1));
}

AVX2 INLINE __m256i mirror_halves(__m256i bytes) {
    __m128i order = _mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

AVX2 INLINE __m256i combine(const __m256i parts[3], const int8_t orders[3][16]) {
    __m256i result = _mm256_setzero_si256();
    for (int i = 0; i < 3; i++)
        result |= _mm256_shuffle_epi8(parts[i], _mm256_broadcastsi128_si256(load(orders[i])));
    return result;
}

/* A hint only, so the address may lie outside the image. */
AVX2 INLINE void fetch_ahead(const uint8_t *at, Size dy) {
    __builtin_prefetch((const void *)((uintptr_t)at + (uintptr_t)dy * ROWS_AHEAD));
}

AVX2 INLINE void move_thirty_two(const uint8_t *from, uint8_t *to, Size x, Size dy, bool mirror) {
    from += mirror ? -x - 31 : x;
    fetch_ahead(from, dy);
    __m256i bytes = mirror ? mirror_halves(load_halves(from + 16, from))
                           : _mm256_loadu_si256((const void *)from);
    _mm256_storeu_si256((void *)(to + x), bytes);
}

AVX2 INLINE void move_planes(const Image source, const Image target, bool mirror) {
    for (Size c = 0; c < target.channels; c++) {
        for (Size y = 0; y < target.height; y++) {
            const uint8_t *from = source.at + c * source.dc + y * source.dy;
            uint8_t *to = target.at + c * target.dc + y * target.dy;
            if (target.width <= 32) {
                Size x = target.width - 16;
                store_halves(to, to + x,
                             mirror ? mirror_halves(load_halves(from - 15, from - x - 15))
                                    : load_halves(from, from + x));
                continue;
            }
            for (Size x = 0; x < target.width - 32; x += 32)
                move_thirty_two(from, to, x, source.dy, mirror);
            move_thirty_two(from, to, target.width - 32, source.dy, mirror);
        }
    }
}

/* Moves three channels. An interleaved source's dc is 1; `swap` then reverses the channels. */
AVX2 INLINE void move_pixels(const Image source, const Image target, bool split, bool merge,
                             bool mirror, bool swap) {
    Size size = split ? 3 : 1;
    for (Size y = 0; y < target.height; y++) {
        const uint8_t *from = source.at + y * source.dy;
        uint8_t *to = target.at + y * target.dy;
        for (Size done = 0; done < target.width; done += 32) { /* two runs of sixteen pixels */
            Size x = least(done, target.width - 16), next = least(done + 16, target.width - 16);
            const uint8_t *low = from + (mirror ? -x - 15 : x) * size;
            const uint8_t *high = from + (mirror ? -next - 15 : next) * size;
            __m256i parts[3], planes[3];
            fetch_ahead(low, source.dy);
            fetch_ahead(high, source.dy);
            for (int i = 0; i < 3; i++) {
                Size offset = i * (split ? 16 : source.dc);
                parts[i] = load_halves(low + offset, high + offset);
            }
            for (int c = 0; c < 3; c++) {
                __m256i plane = split ? combine(parts, SPLIT[c]) : parts[c];
                planes[swap ? 2 - c : c] = mirror ? mirror_halves(plane) : plane;
            }
            for (int i = 0; i < 3; i++) {
                if (merge)
                    store_halves(to + 3 * x + 16 * i, to + 3 * next + 16 * i,
                                 combine(planes, MERGE[i]));
                else
                    store_halves(to + i * target.dc + x, to + i * target.dc + next, planes[i]);
            }
        }
    }
}

AVX2 INLINE bool move(Image source, Image target, bool mirror) {
    bool from_planes = magnitude(source.dx) == 1, to_planes = target.dx == 1;
    bool three = target.channels == 3;
    bool from_pixels = three && magnitude(source.dx) == 3 && magnitude(source.dc) == 1;
    bool to_pixels = three && target.dx == 3 && target.dc == 1;
    bool swap = from_pixels && source.dc < 0;
    if (swap)
        reverse_channels(&source);
    if (from_planes && to_planes) {
        move_planes(source, target, mirror);
    } else if (from_planes && to_pixels) {
        move_pixels(source, target, false, true, mirror, false);
    } else if (from_pixels && to_planes) {
        if (swap)
            reverse_channels(&target);
        move_pixels(source, target, true, false, mirror, false);
    } else if (from_pixels && to_pixels && swap) {
        move_pixels(source, target, true, true, mirror, true);
    } else if (from_pixels && to_pixels && mirror) {
        move_pixels(source, target, true, true, mirror, false);
    } else {
        return false;
    }
    return true;
}

AVX2 bool copy_bytes_avx2(const Image *source, const Image *target) {
    if (target->width < 16)
        return false;
    return source->dx < 0 ? move(*source, *target, true) : move(*source, *target, false);
}
#endif

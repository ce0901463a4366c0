/* The loops of colors.c that compilers vectorise badly or not at all. Each does the whole blocks
 * of 32 pixels, by the arithmetic of augment_pixel.h, and returns how many pixels that was. */
#include "augment.h"

#if HAVE_AVX2
#include <immintrin.h>

#define BYTES _mm256_set1_epi8
#define WORDS _mm256_set1_epi16
#define FLOATS _mm256_set1_ps
#define UNROLLED _Pragma("GCC unroll 4")

typedef __m256i Vector;

AVX2 INLINE Vector load(const uint8_t *at) { return _mm256_loadu_si256((const __m256i_u *)at); }
AVX2 INLINE void store(uint8_t *at, Vector bytes) { _mm256_storeu_si256((__m256i_u *)at, bytes); }

/* These widen within each half of a vector, as the packing instructions narrow. */
AVX2 INLINE Vector words_of(Vector low, Vector high, int half) {
    return half ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
}

AVX2 INLINE Vector pairs_of(Vector low, Vector high, int half) {
    return half ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
}

AVX2 INLINE __m256 floats_of(Vector words, int half) {
    return _mm256_cvtepi32_ps(pairs_of(words, (Vector){0}, half));
}

AVX2 INLINE Vector blend_words(Vector words, const __m256 bases[2], __m256 factor) {
    Vector ints[2];
    UNROLLED for (int k = 0; k < 2; k++)
        ints[k] = _mm256_cvttps_epi32(bases[k] + factor * (floats_of(words, k) - bases[k]));
    return _mm256_packs_epi32(ints[0], ints[1]);
}

AVX2 INLINE Vector blend_bytes(Vector levels, const __m256 bases[4], __m256 factor) {
    return _mm256_packus_epi16(blend_words(words_of(levels, (Vector){0}, 0), bases, factor),
                               blend_words(words_of(levels, (Vector){0}, 1), bases + 2, factor));
}

AVX2 Size blend_levels_avx2(const uint8_t *from, uint8_t *to, Size count, int base, float factor) {
    const __m256 bases[4] = {FLOATS(base), FLOATS(base), FLOATS(base), FLOATS(base)};
    Size i = 0;
    for (; i + 32 <= count; i += 32)
        store(to + i, blend_bytes(load(from + i), bases, FLOATS(factor)));
    return i;
}

/* Green's weight is too large for a signed word, so each of the two products has half of it. */
AVX2 INLINE Vector lumas_of(Vector red, Vector green, Vector blue, int quarter) {
    Vector first = words_of(words_of(red, green, quarter / 2), (Vector){0}, quarter % 2);
    Vector second = words_of(words_of(blue, green, quarter / 2), (Vector){0}, quarter % 2);
    Vector sum = _mm256_add_epi32(_mm256_madd_epi16(first, _mm256_set1_epi32(19235 << 16 | 19595)),
                                  _mm256_madd_epi16(second, _mm256_set1_epi32(19235 << 16 | 7471)));
    return _mm256_srli_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(0x8000)), 16);
}

AVX2 Size saturate_avx2(Channels in, Channels out, Size count, float factor) {
    Size i = 0;
    for (; i + 32 <= count; i += 32) {
        Vector red = load(in.red + i), green = load(in.green + i), blue = load(in.blue + i);
        __m256 lumas[4];
        UNROLLED for (int k = 0; k < 4; k++)
            lumas[k] = _mm256_cvtepi32_ps(lumas_of(red, green, blue, k));
        store(out.red + i, blend_bytes(red, lumas, FLOATS(factor)));
        store(out.green + i, blend_bytes(green, lumas, FLOATS(factor)));
        store(out.blue + i, blend_bytes(blue, lumas, FLOATS(factor)));
    }
    return i;
}

/* Sixteen pixels, as words. */
typedef struct {
    Vector part, middle, bottom;
} Turned;

/* `base` is sector + side + 1, and `falls` has only its top bit set where the side is 1. */
AVX2 INLINE Turned turn_words(Vector top, Vector range, Vector drop, Vector base, Vector falls,
                              Vector turn) {
    Vector hues[2], saturations[2], middles[2];
    __m256 values[2];
    UNROLLED for (int k = 0; k < 2; k++) {
        __m256 spread = floats_of(range, k), one = FLOATS(1);
        __m256 share = floats_of(drop, k) / _mm256_max_ps(spread, one);
        share = _mm256_xor_ps(share, (__m256)pairs_of((Vector){0}, falls, k));
        __m256 sixths = (floats_of(base, k) - one) + share;
        sixths += _mm256_and_ps(_mm256_cmp_ps(sixths, FLOATS(0), _CMP_LT_OQ), FLOATS(6.000003f));
        __m256 circle = sixths / FLOATS(6), scaled = circle * FLOATS(256);
        Vector whole = _mm256_cvttps_epi32(scaled);
        __m256 is_less = _mm256_cmp_ps(scaled - _mm256_cvtepi32_ps(whole), circle, _CMP_LT_OQ);
        hues[k] = _mm256_add_epi32(whole, (Vector)is_less);
        values[k] = floats_of(top, k);
        saturations[k] = _mm256_cvttps_epi32(spread / _mm256_max_ps(values[k], one) * FLOATS(255));
    }
    Vector hue = _mm256_add_epi16(_mm256_packs_epi32(hues[0], hues[1]), turn) & WORDS(255);
    Vector saturation = _mm256_packs_epi32(saturations[0], saturations[1]);
    Vector sixfold = _mm256_mullo_epi16(hue, WORDS(6));
    Vector part = _mm256_mulhi_epu16(_mm256_add_epi16(sixfold, WORDS(1)), WORDS(257));
    Vector even = _mm256_cmpeq_epi16(part & WORDS(1), (Vector){0});
    Vector along = (_mm256_add_epi16(sixfold, part) ^ even) & WORDS(255);
    Vector kept = _mm256_sub_epi16(WORDS((short)65025), _mm256_mullo_epi16(saturation, along));
    UNROLLED for (int k = 0; k < 2; k++) {
        __m256 level = values[k] * floats_of(kept, k) * FLOATS(1.0f / 65025.0f);
        middles[k] = _mm256_cvttps_epi32(level + FLOATS(0.5f));
    }
    Vector least = _mm256_mullo_epi16(top, saturation ^ WORDS(255));
    return (Turned){part, _mm256_packs_epi32(middles[0], middles[1]),
                    _mm256_mulhi_epu16(_mm256_add_epi16(least, WORDS(128)), WORDS(257))};
}

/* Which level each channel takes in each part of the circle. The last part is the first again. */
enum { BOTTOM = 0, MIDDLE = 0x40, TOP = 0x80 };
static const uint8_t CHOICES[3][16] = {
    {TOP, MIDDLE, BOTTOM, BOTTOM, MIDDLE, TOP, TOP},
    {MIDDLE, TOP, TOP, MIDDLE, BOTTOM, BOTTOM, MIDDLE},
    {BOTTOM, BOTTOM, MIDDLE, TOP, TOP, MIDDLE, BOTTOM},
};

AVX2 INLINE Vector chosen(Vector part, int channel, Vector top, Vector middle, Vector bottom) {
    __m128i choices = _mm_loadu_si128((const __m128i_u *)CHOICES[channel]);
    Vector choice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(choices), part);
    Vector lower = _mm256_blendv_epi8(bottom, middle, _mm256_add_epi8(choice, choice));
    return _mm256_blendv_epi8(lower, top, choice);
}

AVX2 Size turn_hues_avx2(Channels in, Channels out, Size count, int turn) {
    Size i = 0;
    for (; i + 32 <= count; i += 32) {
        Vector red = load(in.red + i), green = load(in.green + i), blue = load(in.blue + i);
        Vector top = _mm256_max_epu8(_mm256_max_epu8(red, green), blue), zero = {0};
        Vector bottom = _mm256_min_epu8(_mm256_min_epu8(red, green), blue);
        Vector drop = _mm256_sub_epi8(top, red ^ green ^ blue ^ top ^ bottom);
        Vector range = _mm256_sub_epi8(top, bottom);
        Vector is_red = _mm256_cmpeq_epi8(red, top), is_green = _mm256_cmpeq_epi8(green, top);
        Vector behind = _mm256_blendv_epi8(_mm256_blendv_epi8(green, red, is_green), blue, is_red);
        Vector sector = ~is_red & _mm256_blendv_epi8(BYTES(4), BYTES(2), is_green);
        Vector falls = _mm256_cmpeq_epi8(behind, bottom);
        Vector base = _mm256_add_epi8(sector, falls & BYTES(2));
        Turned halves[2];
        UNROLLED for (int k = 0; k < 2; k++)
            halves[k] = turn_words(words_of(top, zero, k), words_of(range, zero, k),
                                   words_of(drop, zero, k), words_of(base, zero, k),
                                   words_of(zero, falls & BYTES(-128), k), WORDS(turn));
        Vector part = _mm256_packus_epi16(halves[0].part, halves[1].part);
        Vector middle = _mm256_packus_epi16(halves[0].middle, halves[1].middle);
        bottom = _mm256_packus_epi16(halves[0].bottom, halves[1].bottom);
        store(out.red + i, chosen(part, 0, top, middle, bottom));
        store(out.green + i, chosen(part, 1, top, middle, bottom));
        store(out.blue + i, chosen(part, 2, top, middle, bottom));
    }
    return i;
}
#endif

/* Filters a line of an affine map in single precision, eight pixels at a time. Pillow works in
 * double precision and rounds down, so a value close to a whole number is made again exactly. */
#include "affine.h"

#if HAVE_AVX2
#include <immintrin.h>

/* Rounding errors, the fractions' own included, add up to less than half of this. */
#define DOUBT (1.0f / 512)

typedef __m256i Vector;

AVX2 INLINE Vector word_at(const uint8_t *at) {
    int word;
    memcpy(&word, at, sizeof word);
    return _mm256_set1_epi32(word);
}

/* For each pixel, the four levels from its place on. */
AVX2 INLINE Vector gather_words(const uint8_t *in, const int *places) {
#define WORD(k) word_at(in + places[k])
#define PAIR(k) _mm256_blend_epi32(WORD(k), WORD(k + 1), 0xAA)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xCC),
                              _mm256_blend_epi32(PAIR(4), PAIR(6), 0xCC), 0xF0);
}

AVX2 INLINE Vector words_across(const uint8_t *in, const int *places, bool adjoin) {
    if (!adjoin)
        return gather_words(in, places);
    const Vector overlapping = _mm256_setr_epi8(0, 1, 2, 3, 1, 2, 3, 4, 2, 3, 4, 5, 3, 4, 5, 6,
                                                4, 5, 6, 7, 5, 6, 7, 8, 6, 7, 8, 9, 7, 8, 9, 10);
    __m128i levels = _mm_loadu_si128((const __m128i_u *)(in + places[0]));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), overlapping);
}

AVX2 INLINE Vector words_down(int filter, const uint8_t *in, const int *places, bool adjoin,
                              Size stride) {
    Vector words = {0};
    bool cubic = filter == FILTER_BICUBIC;
#pragma GCC unroll 4
    for (int line = !cubic; line < 3 + cubic; line++) {
        Vector levels = words_across(in + line * stride, places, adjoin) & _mm256_set1_epi32(255);
        words |= _mm256_slli_epi32(levels, 8 * line);
    }
    return words;
}

AVX2 INLINE __m256 combined(Vector words, int a, int b, int c, int d) {
    unsigned factors = (a & 255) | (b & 255) << 8 | (c & 255) << 16 | (unsigned)(d & 255) << 24;
    Vector pairs = _mm256_maddubs_epi16(words, _mm256_set1_epi32(factors));
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

AVX2 INLINE __m256 filtered_words(int filter, Vector words, __m256 t) {
    __m256 start = combined(words, 0, 1, 0, 0);
    if (filter == FILTER_BILINEAR)
        return start + t * combined(words, 0, -1, 1, 0);
    __m256 bend = combined(words, 2, -2, 1, -1) + t * combined(words, -1, 1, -1, 1);
    return start + t * (combined(words, -1, 0, 1, 0) + t * bend);
}

/* Each word with its second level four times. */
AVX2 INLINE Vector second_levels(Vector words) {
    const __m128i seconds = _mm_setr_epi8(1, 1, 1, 1, 5, 5, 5, 5, 9, 9, 9, 9, 13, 13, 13, 13);
    return _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(seconds));
}

AVX2 INLINE __m256 fractions_at(const double *at) {
    return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(at + 4)),
                           _mm256_cvtpd_ps(_mm256_loadu_pd(at)));
}

AVX2 INLINE void filter_blocks(int filter, Ways ways, bool adjoin, const Line line) {
    bool cubic = filter == FILTER_BICUBIC;
    for (Size next = 0; next < line.count; next += 8) {
        Size x = least(next, line.count - 8);
        const int *places = line.places + x;
        __m256 values;
        Vector changes = {0}; /* Where the levels are all alike, the value is exact. */
        if (ways == BOTH_WAYS) {
            __m256 across = fractions_at(line.across + x), down = fractions_at(line.down + x);
            __m256 sums[4] = {0};
            Vector middle = second_levels(gather_words(line.in + line.stride, places));
#pragma GCC unroll 4
            for (int k = !cubic; k < 3 + cubic; k++) {
                Vector words = gather_words(line.in + k * line.stride, places);
                sums[k] = filtered_words(filter, words, across);
                changes |= words ^ middle;
            }
            values = cubic ? CUBIC_BETWEEN(sums[0], sums[1], sums[2], sums[3], down)
                           : LINEAR_BETWEEN(sums[1], sums[2], down);
        } else {
            Vector words = ways == DOWN
                               ? words_down(filter, line.in + 1, places, adjoin, line.stride)
                               : words_across(line.in + line.stride, places, adjoin);
            __m256 t = fractions_at((ways == DOWN ? line.down : line.across) + x);
            values = filtered_words(filter, words, t);
            if (ways != NEITHER_WAY)
                changes = words ^ second_levels(words);
        }
        Vector levels = _mm256_cvttps_epi32(values);
        __m128i packed = _mm_packs_epi32(_mm256_castsi256_si128(levels),
                                         _mm256_extracti128_si256(levels, 1));
        _mm_storel_epi64((__m128i_u *)(line.out + x), _mm_packus_epi16(packed, packed));
        Vector settled = _mm256_cmpeq_epi32(_mm256_cvttps_epi32(values - DOUBT),
                                            _mm256_cvttps_epi32(values + DOUBT));
        changes &= _mm256_set1_epi32(cubic ? -1 : 0xFFFF00);
        settled |= _mm256_cmpeq_epi32(changes, (Vector){0});
        for (int open = _mm256_movemask_ps((__m256)settled) ^ 255; UNLIKELY(open); open &= open - 1)
            filter_pixel(filter, ways, line, x + __builtin_ctz(open));
    }
}

/* Constant arguments give each case a loop of its own. */
AVX2 INLINE void filter_by(int filter, Ways ways, bool adjoin, const Line line) {
    if (ways == BOTH_WAYS)
        filter_blocks(filter, BOTH_WAYS, false, line);
    else if (ways == NEITHER_WAY)
        filter_blocks(FILTER_BILINEAR, NEITHER_WAY, false, line);
    else if (ways == DOWN)
        adjoin ? filter_blocks(filter, DOWN, true, line) : filter_blocks(filter, DOWN, false, line);
    else if (adjoin)
        filter_blocks(filter, ACROSS, true, line);
    else
        filter_blocks(filter, ACROSS, false, line);
}

AVX2 Size filter_line_avx2(int filter, Ways ways, bool adjoin, Line line) {
    if (line.count < 8)
        return 0;
    if (filter == FILTER_BICUBIC)
        filter_by(FILTER_BICUBIC, ways, adjoin, line);
    else
        filter_by(FILTER_BILINEAR, ways, adjoin, line);
    return line.count;
}
#endif

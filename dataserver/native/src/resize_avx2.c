/* The two filters in AVX2. */
#include "resize.h"

#if HAVE_AVX2
#include <immintrin.h>

#define STRIP_ROWS 8
#define FEW_PAIRS 3
#define LANE_REACH 12 /* four outputs whose first inputs are this close share a 16-byte load */

typedef struct {
    __m256i high, low;
} Halves;

AVX2 INLINE Halves multiply(__m256i pixels, Halves weights) {
    return (Halves){_mm256_madd_epi16(pixels, weights.high),
                    _mm256_madd_epi16(pixels, weights.low)};
}

AVX2 INLINE Halves add(Halves a, Halves b) {
    return (Halves){_mm256_add_epi32(a.high, b.high), _mm256_add_epi32(a.low, b.low)};
}

/* Leaves FRACTION_BITS after the point. */
AVX2 INLINE __m256i join(Halves sums) {
    return _mm256_add_epi32(sums.high, _mm256_srai_epi32(sums.low, LOW_BITS));
}

AVX2 INLINE __m256i round_off(__m256i levels) {
    return _mm256_mulhrs_epi16(levels, _mm256_set1_epi16(1 << (15 - FRACTION_BITS)));
}

AVX2 INLINE __m256i to_levels(__m256i a, __m256i b) { return round_off(_mm256_packs_epi32(a, b)); }

AVX2 INLINE __m256i to_bytes(const __m256i sums[4]) {
    return _mm256_packus_epi16(to_levels(sums[0], sums[1]), to_levels(sums[2], sums[3]));
}

/* Splits two vectors of weights, packing them lane by lane. */
AVX2 INLINE Halves split(__m256i a, __m256i b) {
    __m256i mask = _mm256_set1_epi32((1 << LOW_BITS) - 1), both[2] = {a, b}, highs[2], lows[2];
    for (int i = 0; i < 2; i++) {
        __m256i size = _mm256_abs_epi32(both[i]);
        highs[i] = _mm256_sign_epi32(_mm256_srli_epi32(size, LOW_BITS), both[i]);
        lows[i] = _mm256_sign_epi32(size & mask, both[i]);
    }
    return (Halves){_mm256_packs_epi32(highs[0], highs[1]), _mm256_packs_epi32(lows[0], lows[1])};
}

INLINE int64_t two_weights(const int32_t *weights) {
    int64_t both;
    memcpy(&both, weights, sizeof both);
    return both;
}

/* Vertical */

AVX2 INLINE void blend_pair(const uint8_t *a, const uint8_t *b, Halves weights, Halves sums[4],
                            bool first) {
    __m256i upper = _mm256_loadu_si256((const void *)a), zero = _mm256_setzero_si256();
    __m256i lower = _mm256_loadu_si256((const void *)b);
    __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
    __m256i pixels[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                         _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
    for (int i = 0; i < 4; i++)
        sums[i] = first ? multiply(pixels[i], weights) : add(sums[i], multiply(pixels[i], weights));
}

/* An odd last tap is paired with whatever line comes next, at weight zero. */
AVX2 INLINE void blend_pairs(Lines lines, Size first, const int32_t *restrict weights, Size pairs,
                             uint8_t *restrict to, Size count) {
    for (Size done = 0; done < count; done += 32) {
        Size x = least(done, count - 32);
        Halves sums[4] = {0};
        for (Size k = 0; k < 2 * pairs; k += 2) {
            __m256i both = _mm256_set1_epi64x(two_weights(weights + k));
            blend_pair(line_at(lines, first + k) + x, line_at(lines, first + k + 1) + x,
                       split(both, both), sums, k == 0);
        }
        __m256i joined[4] = {join(sums[0]), join(sums[1]), join(sums[2]), join(sums[3])};
        _mm256_storeu_si256((void *)(to + x), to_bytes(joined));
    }
}

/* With positive weights, the high parts fit in bytes and their sum in 16 bits: a third less work.
 * A weight of one does not fit, but the next smaller one gives the same level. */
AVX2 INLINE void blend_positive(Lines lines, Size first, const int32_t *weights, Size pairs,
                                uint8_t *to, Size count) {
    const uint8_t *from[2 * FEW_PAIRS];
    Halves parts[FEW_PAIRS];
    for (Size k = 0; k < 2 * pairs; k++)
        from[k] = line_at(lines, first + k);
    for (Size k = 0; k < pairs; k++) {
        __m256i both = _mm256_min_epi32(_mm256_set1_epi64x(two_weights(weights + 2 * k)),
                                        _mm256_set1_epi32((1 << WEIGHT_BITS) - 1));
        __m256i high = _mm256_srli_epi32(both, LOW_BITS);
        __m256i low = _mm256_sub_epi32(both, _mm256_slli_epi32(high, LOW_BITS));
        high = _mm256_packs_epi32(high, high);
        parts[k] = (Halves){_mm256_packs_epi16(high, high), _mm256_packs_epi32(low, low)};
    }
    for (Size done = 0; done < count; done += 32) {
        Size x = least(done, count - 32);
        __m256i levels[2], zero = _mm256_setzero_si256();
        for (int half = 0; half < 2; half++) {
            __m256i high = zero, left = zero, right = zero;
            for (Size k = 0; k < pairs; k++) {
                __m256i a = _mm256_loadu_si256((const void *)(from[2 * k] + x));
                __m256i b = _mm256_loadu_si256((const void *)(from[2 * k + 1] + x));
                __m256i mixed = half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
                __m256i low = parts[k].low;
                high = _mm256_add_epi16(high, _mm256_maddubs_epi16(mixed, parts[k].high));
                left = _mm256_add_epi32(left,
                                        _mm256_madd_epi16(_mm256_unpacklo_epi8(mixed, zero), low));
                right = _mm256_add_epi32(right,
                                         _mm256_madd_epi16(_mm256_unpackhi_epi8(mixed, zero), low));
            }
            __m256i carried = _mm256_packs_epi32(_mm256_srli_epi32(left, LOW_BITS),
                                                 _mm256_srli_epi32(right, LOW_BITS));
            levels[half] = round_off(_mm256_add_epi16(high, carried));
        }
        _mm256_storeu_si256((void *)(to + x), _mm256_packus_epi16(levels[0], levels[1]));
    }
}

AVX2 void blend_avx2(Lines lines, const Taps *taps, Size output, uint8_t *to, Size count) {
    const int32_t *weights = taps->weights + output * taps->stride;
    Size first = taps->first[output], pairs = (taps->length[output] + 1) / 2;
    if (taps->positive && pairs == 1)
        blend_positive(lines, first, weights, 1, to, count);
    else if (taps->positive && pairs == 2)
        blend_positive(lines, first, weights, 2, to, count);
    else if (taps->positive && pairs == FEW_PAIRS)
        blend_positive(lines, first, weights, FEW_PAIRS, to, count);
    else if (pairs == 2)
        blend_pairs(lines, first, weights, 2, to, count);
    else if (pairs == 3)
        blend_pairs(lines, first, weights, 3, to, count);
    else
        blend_pairs(lines, first, weights, pairs, to, count);
}

/* Horizontal, shrinking up to four times: eight outputs at once, two taps a step. */

typedef struct {
    __m256i order; /* picks each output's first two inputs, widened to 16 bits */
    Size bases[2]; /* where the two lanes load from */
    Halves weights[];
} Eight;

INLINE Eight *eight_at(const Across *across, Size x) {
    return (Eight *)((uint8_t *)across->tables +
                     x / 8 * (sizeof(Eight) + across->steps * sizeof(Halves)));
}

AVX2 static bool plan_eights(Across *across, Scratch *scratch) {
    const Taps *taps = across->taps;
    across->steps = divide_up(taps->longest, 2);
    across->tables = scratch_take(scratch, divide_up(taps->count, 8),
                                  sizeof(Eight) + across->steps * sizeof(Halves));
    for (Size x = 0; across->tables && x < taps->count; x += 8) {
        Eight *eight = eight_at(across, x);
        const int32_t *weights[8];
        int32_t first[8];
        uint32_t order[8];
        for (int i = 0; i < 8; i++) {
            Size output = least(x + i, taps->count - 1);
            first[i] = taps->first[output];
            weights[i] = taps->weights + output * taps->stride;
        }
        eight->bases[0] = least(first[0], first[3]);
        eight->bases[1] = least(first[4], first[7]);
        for (int i = 0; i < 8; i++)
            order[i] = 0x80018000u + 0x10001u * (uint32_t)(first[i] - eight->bases[i / 4]);
        memcpy(&eight->order, order, sizeof order);
        for (Size step = 0; step < across->steps; step++) {
            int64_t both[8];
            for (int i = 0; i < 8; i++)
                both[i] = two_weights(weights[i] + 2 * step);
            eight->weights[step] = split(_mm256_setr_epi64x(both[0], both[1], both[4], both[5]),
                                         _mm256_setr_epi64x(both[2], both[3], both[6], both[7]));
        }
    }
    return across->tables;
}

AVX2 INLINE __m256i sum_eight(const uint8_t *left, const uint8_t *right, const __m256i orders[2],
                              const Halves *weights, Size steps) {
    Halves sums = {0};
    __m256i inputs = {0};
    for (Size step = 0; step < steps; step++) {
        if (step % 2 == 0)
            inputs = _mm256_loadu2_m128i((const void *)(right + 2 * step),
                                         (const void *)(left + 2 * step));
        Halves product = multiply(_mm256_shuffle_epi8(inputs, orders[step % 2]), weights[step]);
        sums = step ? add(sums, product) : product;
    }
    return join(sums);
}

AVX2 INLINE void filter_eights(const Across across, Size lines, const Image target, Size steps) {
    for (Size x = 0; x < target.width; x += 8) {
        const Eight *eight = eight_at(&across, x);
        __m256i orders[2] = {eight->order, _mm256_add_epi16(eight->order, _mm256_set1_epi16(2))};
        Size left = eight->bases[0], right = eight->bases[1];
        for (Size line = 0; line < lines; line += 4) {
            __m256i sums[4];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                const uint8_t *from = across.strip + (line + i) * across.pitch;
                sums[i] = sum_eight(from + left, from + right, orders, eight->weights, steps);
            }
            __m256i bytes = _mm256_permutevar8x32_epi32(to_bytes(sums),
                                                        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            __m128i pairs[2] = {_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)};
            for (int i = 0; i < 2; i++) {
                uint8_t *to = target.at + (line + 2 * i) * target.dc + x;
                _mm_storel_epi64((void *)to, pairs[i]);
                _mm_storeh_pi((void *)(to + target.dc), _mm_castsi128_ps(pairs[i]));
            }
        }
    }
}

/* Horizontal, shrinking further: one output at once, sixteen taps a step. */

AVX2 static bool plan_wide(Across *across, Scratch *scratch) {
    const Taps *taps = across->taps;
    across->steps = divide_up(taps->longest, 16);
    Halves *table = scratch_take(scratch, taps->count, across->steps * sizeof(Halves));
    across->tables = table;
    for (Size x = 0; table && x < taps->count; x++) {
        for (Size k = 0; k < 16 * across->steps; k += 16) {
            __m256i weights[2] = {0};
            memcpy(weights, taps->weights + x * taps->stride + k,
                   least(16, taps->longest - k) * sizeof(int32_t));
            *table++ = split(_mm256_permute2x128_si256(weights[0], weights[1], 0x20),
                             _mm256_permute2x128_si256(weights[0], weights[1], 0x31));
        }
    }
    return across->tables;
}

AVX2 static void filter_wide(const Across across, Size lines, const Image target) {
    for (Size line = 0; line < lines; line += 4) {
        const Halves *weights = across.tables;
        for (Size x = 0; x < target.width; x++) {
            const uint8_t *from = across.strip + line * across.pitch + across.taps->first[x];
            Halves sums[4] = {0};
            for (Size step = 0; step < across.steps; step++, weights++) {
                for (int i = 0; i < 4; i++) {
                    const void *inputs = from + i * across.pitch + 16 * step;
                    __m256i pixels = _mm256_cvtepu8_epi16(_mm_loadu_si128(inputs));
                    sums[i] = add(sums[i], multiply(pixels, *weights));
                }
            }
            __m256i whole[4];
            for (int i = 0; i < 4; i++)
                whole[i] = _mm256_add_epi32(_mm256_slli_epi32(sums[i].high, LOW_BITS), sums[i].low);
            __m256i totals = _mm256_hadd_epi32(_mm256_hadd_epi32(whole[0], whole[1]),
                                               _mm256_hadd_epi32(whole[2], whole[3]));
            totals = _mm256_add_epi32(totals, _mm256_permute2x128_si256(totals, totals, 1));
            totals = _mm256_srai_epi32(totals, LOW_BITS);
            __m256i levels = to_levels(totals, totals);
            uint32_t bytes = (uint32_t)_mm256_cvtsi256_si32(_mm256_packus_epi16(levels, levels));
            for (int i = 0; i < 4; i++)
                target.at[(line + i) * target.dc + x] = (uint8_t)(bytes >> 8 * i);
        }
    }
}

bool prepare_across_avx2(Across *across, Size channels, Scratch *scratch) {
    const Taps *taps = across->taps;
    across->rows = STRIP_ROWS;
    across->wide = false;
    for (Size x = 0; x < taps->count; x += 4)
        across->wide |= magnitude(taps->first[least(x + 3, taps->count - 1)] - taps->first[x]) >
                        LANE_REACH;
    /* Loads run on past a line's inputs, into bytes that get no weight. */
    across->pitch = round_up(taps->span + taps->longest + 16, 32);
    across->strip = scratch_take(scratch, STRIP_ROWS * channels, across->pitch);
    return across->strip && (across->wide ? plan_wide : plan_eights)(across, scratch);
}

AVX2 void filter_across_avx2(const Across *across, Image source, Image target) {
    Image strip = {across->strip, source.height, source.width, source.channels,
                   across->pitch * source.channels, 1, across->pitch};
    Size lines = source.height * source.channels;
    copy_image(source, strip, 1);
    if (across->wide) {
        filter_wide(*across, lines, target);
        return;
    }
    switch (across->steps) {
    case 1: filter_eights(*across, lines, target, 1); break;
    case 2: filter_eights(*across, lines, target, 2); break;
    case 3: filter_eights(*across, lines, target, 3); break;
    case 4: filter_eights(*across, lines, target, 4); break;
    case 5: filter_eights(*across, lines, target, 5); break;
    default: filter_eights(*across, lines, target, across->steps);
    }
}
#endif

/* MixUp's arithmetic. Each product and their sum is rounded to the items' type, as torch does. */
#include "native.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

INLINE float from_bfloat(uint32_t bits) {
    float value;
    bits <<= 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bfloat(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE void blend_items(uint8_t *restrict target, const uint8_t *restrict other, Size count,
                        BlendType type, float own_weight, float other_weight) {
    if (type == BLEND_FLOAT) {
        for (Size i = 0; i < count; i++) {
            float a, b;
            memcpy(&a, target + 4 * i, 4);
            memcpy(&b, other + 4 * i, 4);
            a = b * other_weight + a * own_weight;
            memcpy(target + 4 * i, &a, 4);
        }
        return;
    }
    for (Size i = 0; i < count; i++) {
        uint16_t a, b;
        memcpy(&a, target + 2 * i, 2);
        memcpy(&b, other + 2 * i, 2);
        a = to_bfloat(from_bfloat(to_bfloat(from_bfloat(b) * other_weight)) +
                      from_bfloat(to_bfloat(from_bfloat(a) * own_weight)));
        memcpy(target + 2 * i, &a, 2);
    }
}

static Size blend_plain(uint8_t *target, const uint8_t *other, Size count, BlendType type,
                        float own_weight, float other_weight) {
    if (type == BLEND_HALF)
        return 0;
    blend_items(target, other, count, type, own_weight, other_weight);
    return count;
}

#if HAVE_AVX2
/* Every CPU with AVX2 and BMI2 has F16C too. */
#define F16C __attribute__((target("avx2,bmi,bmi2,f16c")))

F16C INLINE __m256 scaled_halves(const uint8_t *at, float weight) {
    __m256 values = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)at));
    values = _mm256_mul_ps(values, _mm256_set1_ps(weight));
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

F16C static Size blend_avx2(uint8_t *target, const uint8_t *other, Size count, BlendType type,
                            float own_weight, float other_weight) {
    if (type != BLEND_HALF) {
        blend_items(target, other, count, type, own_weight, other_weight);
        return count;
    }
    Size done = 0;
    for (; done + 8 <= count; done += 8) {
        __m256 sums = _mm256_add_ps(scaled_halves(other + 2 * done, other_weight),
                                    scaled_halves(target + 2 * done, own_weight));
        _mm_storeu_si128((__m128i_u *)(target + 2 * done),
                         _mm256_cvtps_ph(sums, _MM_FROUND_TO_NEAREST_INT));
    }
    return done;
}
#endif

Size blend_row(uint8_t *target, const uint8_t *other, Size count, BlendType type, float own_weight,
               float other_weight) {
    return BEST(blend)(target, other, count, type, own_weight, other_weight);
}

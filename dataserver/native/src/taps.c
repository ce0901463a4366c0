/* Filter weights. The order of the floating-point operations is part of the definition: any other
 * gives weights that now and then differ from Pillow's in the last bit. */
#include <math.h>

#include "resize.h"

INLINE double kernel_at(double distance, Kernel kernel) {
    double d = fabs(distance);
    if (kernel == BILINEAR)
        return d < 1 ? 1 - d : 0;
    if (d < 1)
        return (1.5 * d - 2.5) * d * d + 1;
    return d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
}

#define GROUP 32 /* outputs weighed side by side, which the compiler vectorises */

typedef struct {
    double scale, support, shrink;
    int size;
} Axis;

/* Weighs outputs [origin, origin + GROUP), and keeps the first `count` as outputs from `index`. */
INLINE void weigh_group(Taps *taps, Axis axis, int origin, Size index, Size count, Kernel kernel) {
    double centre[GROUP], start[GROUP], end[GROUP], total[GROUP];
    int32_t first[GROUP], length[GROUP], rounded[GROUP], longest = 0;
    for (int i = 0; i < GROUP; i++) {
        int output = origin + (i < (int)count ? i : (int)count - 1);
        centre[i] = (output + 0.5) * axis.scale;
        int low = (int)(centre[i] - axis.support + 0.5);
        int high = (int)(centre[i] + axis.support + 0.5);
        start[i] = first[i] = low < 0 ? 0 : low;
        end[i] = high = high > axis.size ? axis.size : high;
        length[i] = high - first[i];
        longest = length[i] > longest ? length[i] : longest;
        total[i] = 0;
    }
    for (int k = 0; k < longest; k++) {
        for (int i = 0; i < GROUP; i++) {
            double weight = kernel_at((start[i] + k - centre[i] + 0.5) * axis.shrink, kernel);
            total[i] += start[i] + k < end[i] ? weight : 0;
        }
    }
    for (int k = 0; k < longest; k++) {
        for (int i = 0; i < GROUP; i++) {
            double weight = kernel_at((start[i] + k - centre[i] + 0.5) * axis.shrink, kernel);
            weight = (start[i] + k < end[i] ? weight : 0) / total[i] * (1 << WEIGHT_BITS);
            rounded[i] = (int32_t)(weight + copysign(0.5, weight));
        }
        for (Size i = 0, stride = taps->stride; i < count; i++)
            taps->weights[(index + i) * stride + k] = rounded[i];
    }
    memcpy(taps->first + index, first, count * sizeof *first);
    memcpy(taps->length + index, length, count * sizeof *length);
    taps->longest = most(taps->longest, longest);
}

INLINE void weigh(Taps *taps, Axis axis, Size origin, Kernel kernel) {
    for (Size i = 0; i < taps->count; i += GROUP) {
        if (kernel == BILINEAR)
            weigh_group(taps, axis, origin + i, i, least(GROUP, taps->count - i), BILINEAR);
        else
            weigh_group(taps, axis, origin + i, i, least(GROUP, taps->count - i), BICUBIC);
    }
}

static void weigh_plain(Taps *taps, Axis axis, Size origin, Kernel kernel) {
    weigh(taps, axis, origin, kernel);
}

#if HAVE_AVX2
AVX2 static void weigh_avx2(Taps *taps, Axis axis, Size origin, Kernel kernel) {
    weigh(taps, axis, origin, kernel);
}
#endif

bool make_taps(Taps *taps, Size size, Size new_size, Size origin, Size count, Kernel kernel,
               Scratch *scratch) {
    if (size == new_size)
        kernel = BILINEAR; /* either kernel then leaves the pixels as they are */
    double scale = (double)size / new_size, stretch = scale < 1 ? 1 : scale;
    Axis axis = {scale, kernel == BICUBIC ? 2 * stretch : stretch, 1 / stretch, (int)size};
    *taps = (Taps){.count = count, .stride = round_up((Size)(2 * axis.support) + 2, 2),
                   .positive = kernel == BILINEAR};
    taps->first = scratch_take(scratch, count, sizeof(int32_t));
    taps->length = scratch_take(scratch, count, sizeof(int32_t));
    taps->weights = scratch_take(scratch, count, taps->stride * sizeof(int32_t));
    if (!taps->first || !taps->length || !taps->weights)
        return false;
    memset(taps->weights, 0, count * taps->stride * sizeof(int32_t));
    BEST(weigh)(taps, axis, origin, kernel);
    taps->start = taps->first[0];
    taps->span = taps->first[count - 1] + taps->length[count - 1] - taps->start;
    for (Size i = 0; i < count; i++)
        taps->first[i] -= (int32_t)taps->start;
    return true;
}

INLINE void swap(int32_t *a, int32_t *b) {
    int32_t kept = *a;
    *a = *b;
    *b = kept;
}

void reverse_outputs(Taps *taps) {
    for (Size i = 0, j = taps->count - 1; i < j; i++, j--) {
        swap(taps->first + i, taps->first + j);
        swap(taps->length + i, taps->length + j);
        for (Size k = 0; k < taps->longest; k++)
            swap(taps->weights + i * taps->stride + k, taps->weights + j * taps->stride + k);
    }
}

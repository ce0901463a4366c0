/* The instructions that mix neighbouring pixels: sharpness and the two blurs. */
#include "augment.h"

#define BLOCK 32 /* So many sums of a blur stay in registers. */

/* The pixels on the border stay as they are. */
INLINE void sharpen(const uint8_t *from, uint8_t *to, Size width, Size height, float factor) {
    memcpy(to, from, width);
    memcpy(to + (height - 1) * width, from + (height - 1) * width, width);
    if (height < 3)
        return;
    /* The lines run on as one, and then their ends are put right. */
    const uint8_t *above = from, *here = from + width, *below = here + width;
    EACH(i, (height - 2) * width - 2) {
        int sum = above[i] + above[i + 1] + above[i + 2] + here[i] + here[i + 1] + here[i + 2] +
                  below[i] + below[i + 1] + below[i + 2];
        to[width + i + 1] = blended(smoothed(sum, here[i + 1]), here[i + 1], factor);
    }
    for (Size at = width; at < (height - 1) * width; at += width) {
        to[at] = from[at];
        to[at + width - 1] = from[at + width - 1];
    }
}

/* `lines` points at the middle one. It fills whole blocks. The compiler keeps an array of sums
 * in registers only if it is given as vectors of the processor's own size. */
#define DEFINE_WEIGHING(attributes, name, lanes)                                                 \
    attributes static void name(float *const *lines, const float *weights, int reach, float *to, \
                                Size count) {                                                    \
        typedef float Floats __attribute__((vector_size(4 * lanes), aligned(4), may_alias));     \
        for (Size x = 0; x < count; x += BLOCK) {                                                \
            Floats sums[BLOCK / lanes];                                                          \
            for (int k = 0; k < BLOCK / lanes; k++)                                              \
                sums[k] = ((const Floats *)(lines[0] + x))[k] * weights[0];                      \
            for (int step = 1; step <= reach; step++) {                                          \
                const Floats *before = (const Floats *)(lines[-step] + x);                       \
                const Floats *after = (const Floats *)(lines[step] + x);                         \
                for (int k = 0; k < BLOCK / lanes; k++)                                          \
                    sums[k] = WEIGHED(sums[k], before[k], after[k], weights[step]);              \
            }                                                                                    \
            for (int k = 0; k < BLOCK / lanes; k++)                                              \
                ((Floats *)(to + x))[k] = sums[k];                                               \
        }                                                                                        \
    }

DEFINE_WEIGHING(, weigh_lines_plain, 4)
#if HAVE_AVX2
DEFINE_WEIGHING(AVX2, weigh_lines_avx2, 8)
#endif

INLINE bool blur(const Instruction *instruction, Planes from, Planes to, Scratch *scratch) {
    float across[WIDEST_BLUR_RADIUS + 1], down[WIDEST_BLUR_RADIUS + 1];
    int wide = gaussian_weights(instruction->ints[0], instruction->reals[0], across);
    int tall = gaussian_weights(instruction->ints[1], instruction->reals[0], down);
    Size width = from.width, height = from.height, length = round_up(width, BLOCK);
    if (!wide && !tall) {
        memcpy(to.at, from.at, size_of(from));
        return true;
    }
    /* A ring holds the source's lines as floats for as long as they are needed. */
    Size kept = least(height, 2 * tall + 1), margin = round_up(wide, 8);
    Size floats = (kept + 2) * length + 2 * margin;
    float *ring = scratch_take(scratch, floats, sizeof *ring);
    float **lines = scratch_take(scratch, height + 2 * tall, sizeof *lines);
    float **shifted = scratch_take(scratch, 2 * wide + 1, sizeof *shifted);
    int *mirrored = scratch_take(scratch, 2 * wide + 1, sizeof *mirrored);
    if (!ring || !lines || !shifted || !mirrored)
        return false;
    memset(ring, 0, floats * sizeof *ring);
    float *result = ring + kept * length, *middle = result + length + margin;
    lines += tall, shifted += wide, mirrored += wide;
    for (int y = -tall; y < height + tall; y++)
        lines[y] = ring + reflected(y, height) % kept * length;
    for (int step = -wide; step <= wide; step++) {
        shifted[step] = middle + step;
        mirrored[step] = reflected(step < 0 ? step : width - 1 + step, width);
    }
    for (Size channel = 0; channel < from.channels; channel++) {
        for (Size y = 0, loaded = 0; y < height; y++) {
            for (; loaded < least(height, y + tall + 1); loaded++) {
                const uint8_t *levels = plane_of(from, channel) + loaded * width;
                float *line = lines[loaded];
                EACH(x, width) line[x] = levels[x];
            }
            BEST(weigh_lines)(lines + y, down, tall, middle, width);
            for (int step = 1; step <= wide; step++) {
                middle[-step] = middle[mirrored[-step]];
                middle[width - 1 + step] = middle[mirrored[step]];
            }
            BEST(weigh_lines)(shifted, across, wide, result, width);
            uint8_t *out = plane_of(to, channel) + y * width;
            EACH(x, width) out[x] = blurred_level(result[x]);
        }
    }
    return true;
}

/* `lines` points at the middle one. */
INLINE void box_lines(const uint8_t *const *lines, BoxFilter box, unsigned *sums, uint8_t *to,
                      Size count) {
    memset(sums, 0, count * sizeof *sums);
    for (int step = -box.radius; step <= box.radius; step++) {
        const uint8_t *line = lines[step];
        EACH(x, count) sums[x] += line[x];
    }
    const uint8_t *before = lines[-box.radius - 1], *after = lines[box.radius + 1];
    EACH(x, count) to[x] = boxed(box, sums[x], before[x] + after[x]);
}

INLINE bool blur_by_boxes(double sigma, Planes from, Planes to, Scratch *scratch) {
    BoxFilter box = box_filter(sigma);
    Size width = from.width, height = from.height, reach = box.radius + 1;
    uint8_t *spare = scratch_take(scratch, area_of(from), 1);
    uint8_t *padded = scratch_take(scratch, width + 2 * reach, 1);
    unsigned *sums = scratch_take(scratch, width, sizeof *sums);
    const uint8_t **lines = scratch_take(scratch, 2 * reach + 1, sizeof *lines);
    if (!spare || !padded || !sums || !lines)
        return false;
    for (Size channel = 0; channel < from.channels; channel++) {
        const uint8_t *in = plane_of(from, channel);
        for (int pass = 0; pass < 2 * BOX_PASSES; pass++) {
            uint8_t *out = pass % 2 ? plane_of(to, channel) : spare;
            for (Size y = 0; y < height; y++) {
                if (pass < BOX_PASSES) {
                    memset(padded, in[y * width], reach);
                    memcpy(padded + reach, in + y * width, width);
                    memset(padded + reach + width, in[y * width + width - 1], reach);
                }
                for (Size k = 0; k <= 2 * reach; k++)
                    lines[k] = pass < BOX_PASSES
                                   ? padded + k
                                   : in + clamped_to(y + k - reach, height - 1) * width;
                box_lines(lines + reach, box, sums, out + y * width, width);
            }
            in = out;
        }
    }
    return true;
}

INLINE bool filter_planes_loops(const Instruction *instruction, Planes from, Planes to,
                                Scratch *scratch) {
    if (instruction->op == OP_GAUSSIAN_BLUR)
        return blur(instruction, from, to, scratch);
    if (instruction->op == OP_BOX_BLUR)
        return blur_by_boxes(instruction->reals[0], from, to, scratch);
    for (Size channel = 0; channel < from.channels; channel++)
        sharpen(plane_of(from, channel), plane_of(to, channel), from.width, from.height,
                instruction->reals[0]);
    return true;
}

DEFINE_LOOP(filter_planes)

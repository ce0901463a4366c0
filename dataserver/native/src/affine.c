/* OP_AFFINE. For each line of the result, it first finds all the places in the source, and then
 * makes each channel from those. */
#include "augment.h"

#define OUTSIDE (-1)
#define BORDER 2 /* A filter reads up to so many pixels beyond the source. */

/* The pixels of a line that lie within the source are all together, as the map is linear. */
typedef struct {
    Size first, count;
    bool adjoin; /* whether their places in the source follow each other */
    bool broken; /* whether some lie outside after all, as when fixed point wraps round */
} Run;

INLINE Run run_within(const int *places, Size width) {
    Size first = 0, end = width;
    while (first < end && places[first] == OUTSIDE)
        first++;
    while (first < end && places[end - 1] == OUTSIDE)
        end--;
    int gaps = 0, signs = 0;
    for (Size x = first + 1; x < end; x++) {
        gaps |= places[x] - places[x - 1] - 1;
        signs |= places[x];
    }
    return (Run){first, end - first, !gaps, signs < 0};
}

/* Fills what lies outside the run, and returns where the run begins. */
INLINE uint8_t *fill_around(const Instruction *affine, Planes to, Size channel, Size y, Run run) {
    uint8_t *line = plane_of(to, channel) + y * to.width, level = fill_level(affine, channel);
    memset(line, level, run.first);
    memset(line + run.first + run.count, level, to.width - run.first - run.count);
    return line + run.first;
}

INLINE void sum_places(const double *matrix, double x, double y, Planes from, int *places,
                       Size count) {
    for (Size i = 0; i < count; i++, x += matrix[0], y += matrix[3]) {
        bool inside = lies_within(x, from.width) && lies_within(y, from.height);
        places[i] = inside ? (int)y * from.width + (int)x : OUTSIDE;
    }
}

INLINE bool map_nearest(const Instruction *affine, Planes from, Planes to, Scratch *scratch) {
    int *places = scratch_take(scratch, to.width, sizeof *places);
    if (!places)
        return false;
    const double *matrix = affine->reals;
    double left = first_sum(matrix), top = first_sum(matrix + 3);
    bool fixed = is_fixed_point(affine), upright = matrix[1] == 0 && matrix[3] == 0;
    FixedLine across = {0}, down = {0};
    Run columns = {0};
    if (fixed) {
        across = fixed_line(matrix), down = fixed_line(matrix + 3);
    } else if (upright) { /* Every line then takes the same columns. */
        sum_places(matrix, left, 0, from, places, to.width);
        columns = run_within(places, to.width);
    }
    for (int y = 0; y < to.height; y++, left += matrix[1], top += matrix[4]) {
        if (fixed) {
            unsigned width = from.width, height = from.height;
            for (int x = 0, count = to.width; x < count; x++) {
                unsigned column = fixed_pixel(across, x, y), row = fixed_pixel(down, x, y);
                places[x] = (column < width) & (row < height) ? (int)(row * width + column) : OUTSIDE;
            }
        } else if (!upright) {
            sum_places(matrix, left, top, from, places, to.width);
        }
        bool crosses = upright && lies_within(top, from.height);
        Run run = !upright ? run_within(places, to.width) : crosses ? columns : (Run){0};
        const int *taken = places + run.first;
        for (Size channel = 0; channel < to.channels; channel++) {
            const uint8_t *in = plane_of(from, channel) + (crosses ? (int)top * from.width : 0);
            uint8_t *out = fill_around(affine, to, channel, y, run);
            if (run.adjoin && run.count) {
                memcpy(out, in + taken[0], run.count);
            } else if (UNLIKELY(run.broken)) {
                for (Size x = 0; x < run.count; x++)
                    out[x] = taken[x] == OUTSIDE ? fill_level(affine, channel) : in[taken[x]];
            } else {
#pragma GCC unroll 4
                for (Size x = 0; x < run.count; x++)
                    out[x] = in[taken[x]];
            }
        }
    }
    return true;
}

/* A copy with its edges repeated, so that no filter needs to check a bound. */
static void add_border(Planes from, Planes to) {
    for (Size channel = 0; channel < from.channels; channel++) {
        for (Size y = 0; y < to.height; y++) {
            Size row = clamped_to(y - BORDER, from.height - 1);
            const uint8_t *in = plane_of(from, channel) + row * from.width;
            uint8_t *out = plane_of(to, channel) + y * to.width;
            memset(out, in[0], BORDER);
            memcpy(out + BORDER, in, from.width);
            memset(out + BORDER + from.width, in[from.width - 1], BORDER);
        }
    }
}

/* A word holds the four levels that a filter goes over, `step` apart, with the first lowest. */
INLINE uint32_t word_at(const uint8_t *at, Size step) {
    return at[0] | at[step] << 8 | at[2 * step] << 16 | (uint32_t)at[3 * step] << 24;
}

INLINE void gather_words(const uint8_t *in, const int *places, Size step, uint32_t *words,
                         Size count) {
#pragma GCC unroll 4
    for (Size x = 0; x < count; x++)
        words[x] = word_at(in + places[x], step);
}

INLINE double filtered_word(int filter, uint32_t word, double t) {
    return filtered_levels(filter, word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24, t);
}

/* If a line's fractions along one axis are all 0, the filter along that axis changes nothing. */
INLINE void filter_one_way(int filter, const uint8_t *in, const int *places, Run run, Size step,
                           const double *fractions, uint32_t *words, uint8_t *out) {
    if (run.adjoin) {
        const uint8_t *at = in + places[0];
        EACH(x, run.count) {
            int a = at[x], b = at[x + step], c = at[x + 2 * step], d = at[x + 3 * step];
            out[x] = filtered_level(filtered_levels(filter, a, b, c, d, fractions[x]));
        }
        return;
    }
    gather_words(in, places, step, words, run.count);
    EACH(x, run.count) out[x] = filtered_level(filtered_word(filter, words[x], fractions[x]));
}

INLINE void filter_both_ways(int filter, const uint8_t *in, const int *places, Size count,
                             Size stride, const double *across, const double *down,
                             uint32_t *words, uint8_t *out) {
    bool cubic = filter == FILTER_BICUBIC;
    for (int line = !cubic; line < 3 + cubic; line++)
        gather_words(in + line * stride, places, 1, words + line * count, count);
    EACH(x, count) {
        double a = cubic ? filtered_word(filter, words[x], across[x]) : 0;
        double b = filtered_word(filter, words[count + x], across[x]);
        double c = filtered_word(filter, words[2 * count + x], across[x]);
        double d = cubic ? filtered_word(filter, words[3 * count + x], across[x]) : 0;
        out[x] = filtered_level(filtered_lines(filter, a, b, c, d, down[x]));
    }
}

INLINE bool any_above_zero(const double *fractions, Size count) {
    uint64_t any = 0;
    for (Size x = 0; x < count; x++) {
        uint64_t bits;
        memcpy(&bits, fractions + x, sizeof bits);
        any |= bits;
    }
    return any;
}

INLINE bool map_filtered(const Instruction affine, int filter, Planes from, Planes to,
                         Scratch *scratch) {
    Planes padded = {NULL, from.width + 2 * BORDER, from.height + 2 * BORDER, from.channels};
    int *places = scratch_take(scratch, to.width, sizeof *places);
    uint32_t *words = scratch_take(scratch, 4 * to.width, sizeof *words);
    double *across = scratch_take(scratch, to.width, sizeof *across);
    double *down = scratch_take(scratch, to.width, sizeof *down);
    padded.at = scratch_take(scratch, size_of(padded), 1);
    if (!places || !words || !across || !down || !padded.at)
        return false;
    add_border(from, padded);
    int width = from.width, height = from.height, stride = padded.width;
    for (int y = 0; y < to.height; y++) {
#pragma GCC ivdep
        for (int x = 0, count = to.width; x < count; x++) {
            double left = mapped(affine.reals, x, y), top = mapped(affine.reals + 3, x, y);
            int inside = lies_within(left, width) & lies_within(top, height);
            int column = pixel_before(inside ? left : 0), row = pixel_before(inside ? top : 0);
            across[x] = fraction_beyond(left, column);
            down[x] = fraction_beyond(top, row);
            places[x] = inside ? (row + BORDER - 1) * stride + column + BORDER - 1 : OUTSIDE;
        }
        Run run = run_within(places, to.width);
        const int *taken = places + run.first;
        const double *right = across + run.first, *lower = down + run.first;
        bool goes_across = any_above_zero(right, run.count);
        bool goes_down = any_above_zero(lower, run.count);
        for (Size channel = 0; channel < to.channels; channel++) {
            const uint8_t *in = plane_of(padded, channel);
            uint8_t *out = fill_around(&affine, to, channel, y, run);
            if (goes_across && goes_down)
                filter_both_ways(filter, in, taken, run.count, stride, right, lower, words, out);
            else if (goes_down)
                filter_one_way(filter, in + 1, taken, run, stride, lower, words, out);
            else if (run.count)
                filter_one_way(filter, in + stride, taken, run, 1, right, words, out);
        }
    }
    return true;
}

static bool is_whole(double value) { return value > -1e9 && value < 1e9 && value == (int)value; }

INLINE bool map_affine_loops(const Instruction *affine, Planes from, Planes to, Scratch *scratch) {
    const double *matrix = affine->reals;
    /* A shift by whole pixels gives the same with any filter. */
    bool shifts = matrix[0] == 1 && matrix[1] == 0 && matrix[3] == 0 && matrix[4] == 1 &&
                  is_whole(matrix[2]) && is_whole(matrix[5]);
    if (shifts || affine->ints[0] == FILTER_NEAREST)
        return map_nearest(affine, from, to, scratch);
    if (affine->ints[0] == FILTER_BILINEAR)
        return map_filtered(*affine, FILTER_BILINEAR, from, to, scratch);
    return map_filtered(*affine, FILTER_BICUBIC, from, to, scratch);
}

DEFINE_LOOP(map_affine)

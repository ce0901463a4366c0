/* OP_AFFINE. For each line of the result, it first finds all the places in the source, and then
 * makes each channel from those. */
#include "affine.h"

#define OUTSIDE (-1)
#define BORDER 2 /* A filter reads up to so many pixels beyond the source. */

/* The pixels of a line that lie within the source are all together, as the map is linear. */
typedef struct {
    Size first, count;
    bool adjoin; /* whether their places in the source follow each other */
    bool broken; /* whether some lie outside after all, as when fixed point wraps round */
} Run;

INLINE Run run_between(const int *places, Size first, Size end) {
    int gaps = 0, signs = 0;
    for (Size x = first + 1; x < end; x++) {
        gaps |= places[x] - places[x - 1] - 1;
        signs |= places[x];
    }
    return (Run){first, end - first, !gaps, signs < 0};
}

INLINE Run run_within(const int *places, Size width) {
    Size first = 0, end = width;
    while (first < end && places[first] == OUTSIDE)
        first++;
    while (first < end && places[end - 1] == OUTSIDE)
        end--;
    return run_between(places, first, end);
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
                bool inside = (column < width) & (row < height);
                places[x] = inside ? (int)(row * width + column) : OUTSIDE;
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

INLINE bool any_above_zero(const double *fractions, Size count) {
    uint64_t any = 0;
    for (Size x = 0; x < count; x++) {
        uint64_t bits;
        memcpy(&bits, fractions + x, sizeof bits);
        any |= bits;
    }
    return any;
}

/* The first x of a run at which a map along one axis has passed `edge`. It never turns back. */
INLINE int crossing(const double *line, int y, double edge, int first, int end) {
    while (first < end) {
        int middle = (first + end) / 2;
        bool passed = (mapped(line, middle, y) >= edge) != (line[0] < 0);
        first = passed ? first : middle + 1;
        end = passed ? middle : end;
    }
    return first;
}

/* Leaves the pixels of a run that lie within the source along one axis. */
INLINE void narrow_run(const double *line, int y, int length, int *first, int *end) {
    if (!lies_within(mapped(line, *first, y), length))
        *first = crossing(line, y, line[0] < 0 ? length : 0, *first, *end);
    if (!lies_within(mapped(line, *first, y), length))
        *end = *first;
    else if (!lies_within(mapped(line, *end - 1, y), length))
        *end = crossing(line, y, line[0] < 0 ? 0 : length, *first, *end);
}

INLINE bool map_filtered(const Instruction affine, int filter, Planes from, Planes to,
                         Scratch *scratch) {
    Planes padded = {NULL, from.width + 2 * BORDER, from.height + 2 * BORDER, from.channels};
    int *places = scratch_take(scratch, to.width, sizeof *places);
    double *across = scratch_take(scratch, to.width, sizeof *across);
    double *down = scratch_take(scratch, to.width, sizeof *down);
    padded.at = scratch_take(scratch, size_of(padded) + SLACK, 1);
    if (!places || !across || !down || !padded.at)
        return false;
    add_border(from, padded);
    int width = from.width, height = from.height, stride = padded.width;
    for (int y = 0; y < to.height; y++) {
        int first = 0, end = to.width;
        narrow_run(affine.reals, y, width, &first, &end);
        narrow_run(affine.reals + 3, y, height, &first, &end);
#pragma GCC ivdep
        for (int x = first; x < end; x++) {
            double left = mapped(affine.reals, x, y) - 0.5;
            double top = mapped(affine.reals + 3, x, y) - 0.5;
            double column = DOUBLE_FLOOR(left), row = DOUBLE_FLOOR(top);
            across[x] = left - column;
            down[x] = top - row;
            places[x] = ((int)row + BORDER - 1) * stride + (int)column + BORDER - 1;
        }
        Run run = run_between(places, first, end);
        Line line = {.stride = stride, .count = run.count, .places = places + first,
                     .across = across + first, .down = down + first};
        Ways ways = ACROSS * any_above_zero(line.across, run.count) +
                    DOWN * any_above_zero(line.down, run.count);
        for (Size channel = 0; channel < to.channels; channel++) {
            line.in = plane_of(padded, channel);
            line.out = fill_around(&affine, to, channel, y, run);
            for (Size x = DONE_BY(filter_line, filter, ways, run.adjoin, line); x < run.count; x++)
                filter_pixel(filter, ways, line, x);
        }
    }
    return true;
}

INLINE bool map_affine_loops(const Instruction *affine, Planes from, Planes to, Scratch *scratch) {
    if (is_whole_shift(affine) || affine->ints[0] == FILTER_NEAREST)
        return map_nearest(affine, from, to, scratch);
    if (affine->ints[0] == FILTER_BILINEAR)
        return map_filtered(*affine, FILTER_BILINEAR, from, to, scratch);
    return map_filtered(*affine, FILTER_BICUBIC, from, to, scratch);
}

DEFINE_LOOP(map_affine)

/* What the plain and the AVX2 filters of an affine map share. */
#ifndef DATASERVER_AFFINE_H
#define DATASERVER_AFFINE_H

#include "augment.h"

#define SLACK 16 /* So many bytes follow the last plane, for loads of whole vectors. */

/* The pixels of one line and channel that lie within the source. Each has the place in `in` of
 * the first of its 4x4 levels, and its fractions along both axes. */
typedef struct {
    const uint8_t *in;
    uint8_t *out;
    Size stride, count;
    const int *places;
    const double *across, *down;
} Line;

/* If a line's fractions along an axis are all 0, the filter along that axis changes nothing. */
typedef enum { NEITHER_WAY, ACROSS, DOWN, BOTH_WAYS } Ways;

INLINE double filter_levels(int filter, const uint8_t *at, Size step, double t) {
    return filtered_levels(filter, at[0], at[step], at[2 * step], at[3 * step], t);
}

INLINE void filter_pixel(int filter, Ways ways, const Line line, Size x) {
    const uint8_t *at = line.in + line.places[x];
    double across = line.across[x], down = line.down[x], value;
    if (ways == BOTH_WAYS)
        value = filtered_lines(filter, filter_levels(filter, at, 1, across),
                               filter_levels(filter, at + line.stride, 1, across),
                               filter_levels(filter, at + 2 * line.stride, 1, across),
                               filter_levels(filter, at + 3 * line.stride, 1, across), down);
    else if (ways == DOWN)
        value = filter_levels(filter, at + 1, line.stride, down);
    else
        value = filter_levels(filter, at + line.stride, 1, across);
    line.out[x] = filtered_level(value);
}

/* `adjoin` says whether the places follow each other. It returns how many pixels it has made. */
Size filter_line_avx2(int filter, Ways ways, bool adjoin, Line line);

#endif

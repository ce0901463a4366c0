/* The parts of a filtered resize. Source rows go, a strip at a time, through the horizontal
 * filter into a ring of planar rows, which the vertical filter reads. Both stay in the cache. */
#ifndef DATASERVER_RESIZE_H
#define DATASERVER_RESIZE_H

#include "native.h"

#define WEIGHT_BITS 22
/* Vector multiplies take 16 bits, so a weight w is split into w / 2^15 and the remainder. Joining
 * the two sums afterwards is exact. */
#define LOW_BITS 15
#define FRACTION_BITS (WEIGHT_BITS - LOW_BITS)
#define SHORTEST_BLEND 32
#define MOST_CHANNELS 4 /* at a time */

/* For each output along one axis: which inputs it mixes, and their weights. */
typedef struct {
    Size count;
    int32_t *first, *length;
    int32_t *weights; /* `stride` to an output, zero after its length */
    Size stride;      /* even */
    Size longest;
    bool positive;    /* no weight is below zero */
    Size start, span; /* the inputs that are used; `first` counts from `start` */
} Taps;

/* Outputs [origin, origin + count) of `size` inputs resized to `new_size`. */
bool make_taps(Taps *taps, Size size, Size new_size, Size origin, Size count, Kernel kernel,
               Scratch *scratch);
void reverse_outputs(Taps *taps);

/* Lines that are `pitch` bytes apart, line i being at `i & wrap`. */
typedef struct {
    const uint8_t *at;
    Size pitch, wrap;
} Lines;

INLINE const uint8_t *line_at(Lines lines, Size i) {
    return lines.at + (i & lines.wrap) * lines.pitch;
}

/* The horizontal filter, with whatever it has worked out in advance. */
typedef struct {
    const Taps *taps;
    uint8_t *strip;
    Size rows, pitch; /* of the strip; the rows are a power of two */
    void *tables;
    Size steps;
    bool wide;
} Across;

/* `filter_across` takes up to a strip of the inputs in use. Its target's lines (each
 * channel of each row) are `dc` apart; it may fill a whole strip, and a multiple of 8 columns.
 * `blend` writes `count` bytes, at least SHORTEST_BLEND, of one output line. */
bool prepare_across_avx2(Across *across, Size channels, Scratch *scratch);
void filter_across_avx2(const Across *across, Image source, Image target);
void blend_avx2(Lines lines, const Taps *taps, Size output, uint8_t *to, Size count);

#endif

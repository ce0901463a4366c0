/* The parts of a filtered resize. Source rows go, a strip at a time, through the horizontal
 * filter into a ring of planar rows, which the vertical filter reads. Both stay in the cache. */
#ifndef DATASERVER_RESIZE_H
#define DATASERVER_RESIZE_H

#include "native.h"

#define WEIGHT_BITS 22
#define STRIP_ROWS 8
#define MOST_CHANNELS 4 /* at a time */

/* For each output along one axis: which inputs it mixes, and their weights. */
typedef struct {
    Size count;
    int32_t *first, *length;
    int32_t *weights; /* `stride` to an output, zero after its length */
    Size stride;      /* even */
    Size longest;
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

/* The horizontal filter, with whatever it has worked out in advance. */
typedef struct {
    const Taps *taps;
    uint8_t *strip;
    Size pitch;
    void *tables;
    Size steps;
    bool wide;
} Across;

/* `filter_across` takes up to STRIP_ROWS rows of the inputs in use. Its target's lines (each
 * channel of each row) are `dc` apart; it may fill STRIP_ROWS rows, and a multiple of 8 columns.
 * `blend` writes `count` bytes of one output line. It may read 32 bytes of a shorter line. */
bool prepare_across_avx2(Across *across, Size channels, Scratch *scratch);
void filter_across_avx2(const Across *across, Image source, Image target);
void blend_avx2(Lines lines, const Taps *taps, Size output, uint8_t *to, Size count);

#endif

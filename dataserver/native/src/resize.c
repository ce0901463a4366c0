/* Resizes a window: the order of the work, and the filters in plain C. */
#include "resize.h"

#define LONGEST_RUN 64
#define HEADROOM 128 /* levels either side of a byte's range; bicubic overshoots by far less */

/* Pillow finds the nearest pixel by a running sum; a product would round differently. */
static Size *nearest_offsets(Size size, Size new_size, Size origin, Size count, Size step,
                             Scratch *scratch) {
    Size *offsets = scratch_take(scratch, count, sizeof *offsets);
    double scale = (double)size / new_size, position = scale / 2;
    for (Size i = 0; offsets && i < origin + count; i++, position += scale)
        if (i >= origin)
            offsets[i - origin] = least((Size)position, size - 1) * step;
    return offsets;
}

static bool pick_nearest(const Image source, const Image target, Size width, Size height,
                         Size left, Size top, Scratch *scratch) {
    Size *columns = nearest_offsets(source.width, width, left, target.width, source.dx, scratch);
    Size *rows = nearest_offsets(source.height, height, top, target.height, source.dy, scratch);
    if (!columns || !rows)
        return false;
    for (Size y = 0; y < target.height; y++) {
        for (Size c = 0; c < target.channels; c++) {
            const uint8_t *from = source.at + rows[y] + c * source.dc;
            uint8_t *to = target.at + y * target.dy + c * target.dc;
#pragma GCC unroll 4
            for (Size x = 0; x < target.width; x++)
                to[x * target.dx] = from[columns[x]];
        }
    }
    return true;
}

/* Written so that compilers vectorise it with 16-bit multiplies, which every CPU has. */
INLINE void add_line(const uint8_t *from, int32_t weight, uint16_t *highs, int32_t *lows,
                     Size count, bool first) {
    int16_t high = (weight + (1 << (LOW_BITS - 1))) >> LOW_BITS;
    int16_t low = weight - high * (1 << LOW_BITS);
    for (Size x = 0; x < count; x++) {
        highs[x] = (first ? (2 * HEADROOM + 1) << (FRACTION_BITS - 1) : highs[x]) + from[x] * high;
        lows[x] = (first ? 0 : lows[x]) + (int16_t)from[x] * low;
    }
    __asm__(""); /* keeps GCC from merging two lines into a loop that it cannot vectorise */
}

INLINE void blend_run(Lines lines, const Taps *taps, Size output, uint8_t *restrict to,
                      Size count) {
    const int32_t *weights = taps->weights + output * taps->stride;
    Size first = taps->first[output], length = taps->length[output];
    uint16_t highs[LONGEST_RUN];
    int32_t lows[LONGEST_RUN];
    add_line(line_at(lines, first), weights[0], highs, lows, count, true);
    for (Size k = 1; k < length; k++)
        add_line(line_at(lines, first + k), weights[k], highs, lows, count, false);
    for (Size x = 0; x < count; x++) {
        uint16_t sum = highs[x] + (lows[x] >> LOW_BITS);
        int16_t level = (sum >> FRACTION_BITS) - HEADROOM;
        level = level > 255 ? 255 : level;
        to[x] = (uint8_t)(level & ~(level >> 15));
    }
}

static void blend_plain(Lines lines, const Taps *taps, Size output, uint8_t *to, Size count) {
    for (Size done = 0; done < count; done += SHORTEST_BLEND) {
        Size x = least(done, count - SHORTEST_BLEND);
        blend_run((Lines){lines.at + x, lines.pitch, lines.wrap}, taps, output, to + x,
                  SHORTEST_BLEND);
    }
}

static bool prepare_across_plain(Across *across, Size channels, Scratch *scratch) {
    across->rows = channels < 3 ? 32 : 16;
    across->pitch = across->rows * channels;
    across->strip = scratch_take(scratch, across->taps->span + across->taps->count, across->pitch);
    return across->strip;
}

/* With the strip on its side, the horizontal filter is a vertical one, and vectorises as well. */
static void filter_across_plain(const Across *across, Image source, Image target) {
    Size pitch = across->pitch;
    Image before = {across->strip, source.height, source.width, source.channels,
                    source.channels, pitch, 1};
    Image after = part_of(before, source.width, 0, target.width, target.height);
    Lines lines = {before.at, pitch, -1};
    copy_image(source, before, 1);
    for (Size x = 0; x < target.width; x++) {
        uint8_t *to = after.at + x * pitch;
        switch (pitch) {
        case 32: blend_run(lines, across->taps, x, to, 32); break;
        case 48: blend_run(lines, across->taps, x, to, 48); break;
        default: blend_run(lines, across->taps, x, to, 64);
        }
    }
    copy_image(after, target, 1);
}

typedef struct {
    Across across;
    const Taps *down;
    uint8_t *ring, *spare_row;
    Size ring_rows, pitch;
} Filters;

/* The source holds just the inputs in use, and at most MOST_CHANNELS. */
static void run_filters(const Filters *filters, Image source, Image target) {
    const Taps *down = filters->down;
    Size pitch = filters->pitch, row_size = pitch * target.channels, wrap = filters->ring_rows - 1;
    Image ring = {filters->ring, wrap + 1, target.width, target.channels, row_size, 1, pitch};
    Image spare = {filters->spare_row, 1, target.width, target.channels, 0, 1, pitch};
    bool direct = target.dx == 1 && target.width >= SHORTEST_BLEND;
    for (Size y = 0, ready = 0; y < target.height; y++) {
        for (; ready < down->first[y] + down->length[y]; ready += filters->across.rows) {
            Size rows = least(filters->across.rows, source.height - ready);
            BEST(filter_across)(&filters->across, part_of(source, 0, ready, source.width, rows),
                                part_of(ring, 0, ready & wrap, ring.width, rows));
        }
        Image row = part_of(target, 0, y, target.width, 1), planes = direct ? row : spare;
        for (Size c = 0; c < target.channels; c++)
            BEST(blend)((Lines){ring.at + c * pitch, row_size, wrap}, down, y,
                        planes.at + c * planes.dc, most(target.width, SHORTEST_BLEND));
        if (!direct)
            copy_image(spare, row, 1);
    }
}

static bool filter(Image source, Image target, Size width, Size height, Size x, Size y,
                   Kernel kernel, Scratch *scratch) {
    Taps across, down;
    if (!make_taps(&across, source.width, width, x, target.width, kernel, scratch) ||
        !make_taps(&down, source.height, height, y, target.height, kernel, scratch))
        return false;
    if (target.dx < 0) {
        reverse_columns(&target);
        reverse_outputs(&across);
    }
    Size channels = least(target.channels, MOST_CHANNELS);
    Filters filters = {.across.taps = &across, .down = &down, .ring_rows = 1,
                       .pitch = round_up(target.width, SHORTEST_BLEND)};
    if (!BEST(prepare_across)(&filters.across, channels, scratch))
        return false;
    while (filters.ring_rows < down.longest + filters.across.rows)
        filters.ring_rows *= 2;
    filters.ring = scratch_take(scratch, filters.ring_rows, channels * filters.pitch);
    filters.spare_row = scratch_take(scratch, channels, filters.pitch);
    if (!filters.ring || !filters.spare_row)
        return false;
    for (Size c = 0; c < target.channels; c += MOST_CHANNELS) {
        Image from = part_of(source, across.start, down.start, across.span, down.span), to = target;
        from.at += c * from.dc;
        to.at += c * to.dc;
        from.channels = to.channels = least(MOST_CHANNELS, target.channels - c);
        run_filters(&filters, from, to);
    }
    return true;
}

bool resize_window(Image source, Image target, Size width, Size height, Size x, Size y,
                   Kernel kernel) {
    if (width == source.width && height == source.height) {
        copy_image(part_of(source, x, y, target.width, target.height), target, 1);
        return true;
    }
    if (source.dc == 0 && source.channels > 1) { /* grey, repeated: resize it once */
        Image grey = target, rest = target;
        source.channels = grey.channels = 1;
        if (!resize_window(source, grey, width, height, x, y, kernel))
            return false;
        rest.at += rest.dc;
        grey.channels = --rest.channels;
        grey.dc = 0;
        copy_image(grey, rest, 1);
        return true;
    }
    Scratch scratch;
    scratch_open(&scratch);
    bool done = kernel == NEAREST ? pick_nearest(source, target, width, height, x, y, &scratch)
                                  : filter(source, target, width, height, x, y, kernel, &scratch);
    scratch_close(&scratch);
    return done;
}

/* How marks are stored, and the stuffing that their positions count. */
#include "jpeg.h"

#define MARK_PIXELS 16 /* from one mark to the next, where MCUs are narrow enough */
#define STAMP_SAMPLES 8

/* Cheap rather than thorough: the sizes, and a few words from all over the scan. */
static uint64_t stamp_of(const Frame *frame) {
    uint64_t stamp = (uint64_t)frame->scan.size << 32 | frame->width << 16 | frame->height;
    for (Size i = 0; i < STAMP_SAMPLES; i++) {
        Size at = frame->scan.size / STAMP_SAMPLES * i;
        uint64_t word = 0;
        memcpy(&word, frame->scan.at + at, least(sizeof word, frame->scan.size - at));
        stamp = (stamp ^ stamp >> 32) * 0x9E3779B97F4A7C15u + word;
    }
    return stamp;
}

Layout lay_out_marks(const Frame *frame) {
    Layout layout = {.components = frame->components, .stamp = stamp_of(frame)};
    int position_bits = 64 - __builtin_clzll(8 * (uint64_t)frame->scan.size);
    layout.spacing = divide_up(MARK_PIXELS, 8 * frame->across);
    layout.per_row = divide_up(frame->columns, layout.spacing);
    layout.count = layout.per_row * frame->rows + 1;
    layout.bytes = (int)divide_up(position_bits + DC_BITS * frame->components, 8);
    layout.size = sizeof layout.stamp + layout.count * layout.bytes;
    return layout;
}

void put_mark(const Layout *layout, uint8_t *marks, Size index, Size bit, const int *dc) {
    uint64_t mark = (uint64_t)bit;
    uint8_t *at = marks + sizeof layout->stamp + index * layout->bytes;
    for (int c = 0; c < layout->components; c++)
        mark = mark << DC_BITS | (uint64_t)(dc[c] + DC_LIMIT);
    for (int i = layout->bytes; i--; mark >>= 8)
        at[i] = (uint8_t)mark;
}

/* Loads the eight bytes that end with the mark; the stamp makes room for that before the first. */
Place get_mark(const Layout *layout, const uint8_t *marks, Size index) {
    Place place = {0};
    uint64_t mark = window_at(marks + (index + 1) * layout->bytes, 0);
    mark &= UINT64_MAX >> (64 - 8 * layout->bytes);
    for (int c = layout->components - 1; c >= 0; c--, mark >>= DC_BITS)
        place.dc[c] = (int)(mark % (1 << DC_BITS)) - DC_LIMIT;
    place.bit = (Size)(mark & INT32_MAX);
    return place;
}

Size unstuff(Span *stuffed, uint8_t *to) {
    const uint8_t *at = stuffed->at, *end = at + stuffed->size;
    Size size = 0;
    while (at < end) {
        const uint8_t *found = memchr(at, 0xFF, end - at);
        Size plain = (found ? found : end) - at;
        memcpy(to + size, at, plain);
        size += plain;
        at += plain;
        if (end - at < 2 || (at[1] && (at[1] & ~7) != RST0))
            break;
        if (!at[1])
            to[size++] = 0xFF;
        at += 2;
    }
    *stuffed = (Span){at, end - at};
    return size;
}

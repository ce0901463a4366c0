/* Walks a whole scan once, to check it and to note where its MCUs begin. */
#include "jpeg.h"

/* Follows the stuffed scan alongside the walk, to turn the walk's positions into the file's. */
typedef struct {
    Span scan;
    Size next_ff; /* where the next 0xFF is in the stuffed scan */
    Size dropped; /* the bytes before it that the unstuffed scan lacks */
} Follower;

static void find_ff(Follower *follower, Size from) {
    const uint8_t *found = NULL;
    if (from < follower->scan.size)
        found = memchr(follower->scan.at + from, 0xFF, follower->scan.size - from);
    follower->next_ff = found ? found - follower->scan.at : follower->scan.size;
}

static int after_ff(const Follower *follower) {
    Size at = follower->next_ff + 1;
    return at < follower->scan.size ? follower->scan.at[at] : -1;
}

/* False if a marker lies before `bit`, where the walk expected none. */
INLINE bool follow(Follower *follower, Size bit) {
    while (follower->next_ff < (bit >> 3) + follower->dropped) {
        if (after_ff(follower))
            return false;
        follower->dropped++;
        find_ff(follower, follower->next_ff + 2);
    }
    return true;
}

/* False unless `marker` comes right after the byte in which an MCU ended at `bit`. */
static bool pass_marker(Follower *follower, Size bit, int marker) {
    Size byte = divide_up(bit, 8);
    if (!follow(follower, 8 * byte) || follower->next_ff != byte + follower->dropped ||
        after_ff(follower) != marker)
        return false;
    follower->dropped += 2;
    find_ff(follower, follower->next_ff + 2);
    return true;
}

typedef struct {
    const Frame *frame;
    Layout layout;
    Codes codes;
    Span scan; /* unstuffed */
    uint8_t *marks;
} Walk;

INLINE bool note(const Walk *walk, Follower *follower, Size index, const Place *place) {
    if (!follow(follower, place->bit))
        return false;
    put_mark(&walk->layout, walk->marks, index, place->bit + 8 * follower->dropped, place->dc);
    return true;
}

INLINE bool walk_scan(const Walk *walk) {
    const Frame *frame = walk->frame;
    Follower follower = {.scan = frame->scan};
    Place place = {0};
    Size marked = 0, restarts = 0, to_restart = frame->restart ? frame->restart : -1;
    find_ff(&follower, 0);
    for (Size row = 0; row < frame->rows; row++) {
        for (Size column = 0, next_mark = 0; column < frame->columns; column++, to_restart--) {
            if (column == next_mark) {
                if (!note(walk, &follower, marked++, &place))
                    return false;
                next_mark += walk->layout.spacing;
            }
            if (to_restart == 0) {
                if (!pass_marker(&follower, place.bit, RST0 + restarts++ % 8))
                    return false;
                place = restarted(place);
                to_restart = frame->restart;
            }
            if (!pass_mcu(&walk->codes, true, walk->scan.at, 8 * walk->scan.size, &place))
                return false;
        }
    }
    return note(walk, &follower, marked, &place) && pass_marker(&follower, place.bit, EOI);
}

static bool walk_plain(const Walk *walk) { return walk_scan(walk); }

#if HAVE_AVX2
AVX2 static bool walk_avx2(const Walk *walk) { return walk_scan(walk); } /* for BMI2's shifts */
#endif

Span mark_jpeg(Span file, Scratch *scratch) {
    Frame frame;
    if (!read_frame(file, &frame))
        return (Span){0};
    for (int c = 0; c < frame.components; c++) {
        Table completed = frame.tables[0][frame.uses[c][0]];
        if (!complete_dc_table(&completed))
            return (Span){0};
    }
    Walk walk = {.frame = &frame, .layout = lay_out_marks(&frame)};
    bool have_codes = make_codes(&frame, true, &walk.codes, scratch);
    walk.marks = scratch_take(scratch, walk.layout.size, 1);
    uint8_t *scan = scratch_take(scratch, frame.scan.size + MCU_BYTES, 1);
    if (!have_codes || !walk.marks || !scan)
        return (Span){0};
    Span rest = frame.scan;
    walk.scan = (Span){scan, unstuff(&rest, scan)};
    memset(scan + walk.scan.size, 0, MCU_BYTES);
    memcpy(walk.marks, &walk.layout.stamp, sizeof walk.layout.stamp);
    return BEST(walk)(&walk) ? (Span){walk.marks, walk.layout.size} : (Span){0};
}

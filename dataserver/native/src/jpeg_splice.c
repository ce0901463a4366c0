/* Builds a small JPEG from the MCUs that a box needs. Their bits are copied as they are, except
 * that DC values are coded as differences, so the first after each jump is coded anew. */
#include "jpeg.h"

#define LARGEST_SHARE 0.93 /* of the MCUs; above it, the splice costs more than it saves */
#define NARROWEST_FRAME 5  /* below this, libjpeg-turbo upsamples chroma in another way */
#define DC_GROWTH 12       /* bytes allowed for an MCU's new DC codes */
/* libjpeg-turbo uses its fast Huffman decoder only while this much input a block remains. */
#define TAIL_BYTES 512

/* Which MCUs to take along one axis, and the pixels that the new frame has there. */
typedef struct {
    Size first, end, pixels;
} Extent;

/* Also moves `*start` into the new frame. Upsampling mixes in the neighbouring chroma sample, so a
 * subsampled axis needs a margin. */
static Extent extent_for(Size *start, Size length, Size size, int sampling) {
    Size margin = sampling > 1, mcu = 8 * sampling;
    Size first = most(*start - margin, 0) / mcu, end = least(*start + length + margin, size);
    if (margin) {
        end = least(most(end, first * mcu + NARROWEST_FRAME), size);
        first -= first && end - first * mcu < NARROWEST_FRAME;
    }
    *start -= first * mcu;
    return (Extent){first, divide_up(end, mcu), end - first * mcu};
}

/* The new scan, unstuffed. There are eight bytes to spare after `capacity` bits. */
typedef struct {
    uint8_t *at;
    Size bit, capacity;
    int dc[MOST_COMPONENTS];
    DcWords words[MOST_COMPONENTS];
} Writer;

INLINE void store(uint8_t *at, uint64_t word) {
    word = big_endian(word);
    memcpy(at, &word, sizeof word);
}

/* Writes the highest `count` bits of `window`, 57 at most. */
INLINE void put_bits(Writer *writer, uint64_t window, Size count) {
    uint8_t *at = writer->at + (writer->bit >> 3);
    int used = writer->bit & 7;
    store(at, (uint64_t)(*at & 0xFF00 >> used) << 56 | window >> used);
    writer->bit += count;
}

INLINE bool copy_bits(Writer *writer, const uint8_t *scan, Size from, Size end) {
    if (end < from || end - from > writer->capacity - writer->bit)
        return false;
    Size odd = least(-writer->bit & 7, end - from);
    put_bits(writer, window_at(scan, from), odd);
    from += odd;
    uint8_t *to = writer->at + (writer->bit >> 3);
    for (Size i = 0, count = divide_up(end - from, 8); i < count; i += 7)
        store(to + i, window_at(scan + (from >> 3) + i, from & 7));
    writer->bit += end - from;
    return true;
}

INLINE bool put_dc(Writer *writer, int component, int dc) {
    int change = dc - writer->dc[component];
    int category = change ? 32 - __builtin_clz(abs(change)) : 0;
    if (category >= DC_CATEGORIES || writer->capacity - writer->bit < 32)
        return false;
    const DcWords *words = &writer->words[component];
    int count = words->lengths[category] + category;
    uint64_t value = (uint64_t)(change - (change < 0)) & ((1u << category) - 1);
    put_bits(writer, ((uint64_t)words->bits[category] << category | value) << (64 - count), count);
    return true;
}

typedef struct {
    Frame frame;
    Layout layout;
    const uint8_t *marks;
    Extent across, down;
    Codes codes;
    Writer writer;
    /* The stretch of the scan in hand, unstuffed, and the places of the marks at its ends. */
    uint8_t *stretch;
    Size stretch_capacity;
    Place place, end;
} Splice;

static Place mark_at(const Splice *splice, Size row, Size mark) {
    return get_mark(&splice->layout, splice->marks, row * splice->layout.per_row + mark);
}

static bool load_stretch(Splice *splice, Size row, Size first_mark, Size last_mark) {
    splice->place = mark_at(splice, row, first_mark);
    splice->end = mark_at(splice, row, last_mark);
    Size start = splice->place.bit >> 3, end = splice->end.bit >> 3;
    if (end < start || end >= splice->frame.scan.size || end - start > splice->stretch_capacity)
        return false;
    Span stuffed = {splice->frame.scan.at + start, end - start};
    Size size = unstuff(&stuffed, splice->stretch);
    splice->stretch[size] = splice->frame.scan.at[end];
    splice->place.bit &= 7;
    splice->end.bit = 8 * size + (splice->end.bit & 7);
    return stuffed.size == 0;
}

/* Copies the next MCU with new DC codes. */
INLINE bool recode_mcu(Splice *splice) {
    const Codes *codes = &splice->codes;
    const uint8_t *scan = splice->stretch;
    Size bit = splice->place.bit;
    uint64_t window = window_at(scan, bit);
    for (int block = 1 - codes->first_blocks; block < codes->components; block++) {
        int c = block < 0 ? 0 : block;
        if (!read_dc(codes->dc[c], scan, &bit, &window, &splice->place.dc[c]) ||
            !put_dc(&splice->writer, c, splice->place.dc[c]))
            return false;
        splice->writer.dc[c] = splice->place.dc[c];
        Size start = bit;
        if (!skip_ac(codes->ac[c], false, scan, &bit, &window) || bit > splice->end.bit ||
            !copy_bits(&splice->writer, scan, start, bit))
            return false;
    }
    splice->place.bit = bit;
    return true;
}

/* Copies MCUs from `*column` on, as far as the last mark before the row's end or the next restart.
 * If no mark comes before that, it copies the few MCUs up to there one by one. */
INLINE bool copy_stretch(Splice *splice, Size row, Size *column) {
    const Frame *frame = &splice->frame;
    Size spacing = splice->layout.spacing, base = row * frame->columns, end = splice->across.end;
    if (frame->restart)
        end = least(end, round_up(base + *column + 1, frame->restart) - base);
    Size first_mark = *column / spacing;
    Size last_mark = end == frame->columns ? splice->layout.per_row : end / spacing;
    bool to_mark = last_mark > first_mark;
    if (!load_stretch(splice, row, first_mark, to_mark ? last_mark : first_mark + 1))
        return false;
    for (Size at = first_mark * spacing; at < (to_mark ? *column + 1 : end); at++) {
        if (restarts_at(frame, base + at))
            splice->place = restarted(splice->place);
        if (at < *column
                ? !pass_mcu(&splice->codes, false, splice->stretch, splice->end.bit, &splice->place)
                : !recode_mcu(splice))
            return false;
    }
    *column = to_mark ? last_mark * spacing : end;
    if (!to_mark)
        return true;
    memcpy(splice->writer.dc, splice->end.dc, sizeof splice->writer.dc);
    return copy_bits(&splice->writer, splice->stretch, splice->place.bit, splice->end.bit);
}

INLINE bool copy_scan(Splice *splice) {
    for (Size row = splice->down.first; row < splice->down.end; row++)
        for (Size column = splice->across.first; column < splice->across.end;)
            if (!copy_stretch(splice, row, &column))
                return false;
    put_bits(&splice->writer, UINT64_MAX, -splice->writer.bit & 7);
    return true;
}

static bool copy_scan_plain(Splice *splice) { return copy_scan(splice); }

#if HAVE_AVX2
AVX2 static bool copy_scan_avx2(Splice *splice) { return copy_scan(splice); }
#endif

/* The marks say how much memory the copying needs. It checks again, as they may be wrong. */
static bool take_memory(Splice *splice, Scratch *scratch) {
    Size spacing = splice->layout.spacing, total = 0, widest = 0;
    for (Size row = splice->down.first; row < splice->down.end; row++) {
        Size size = (mark_at(splice, row, divide_up(splice->across.end, spacing)).bit >> 3) -
                    (mark_at(splice, row, splice->across.first / spacing).bit >> 3);
        total += size;
        widest = most(widest, size);
        if (size < 0 || total > splice->frame.scan.size)
            return false;
    }
    total += (splice->down.end - splice->down.first) *
                 (splice->across.end - splice->across.first) * DC_GROWTH + 8;
    splice->stretch_capacity = widest;
    splice->stretch = scratch_take(scratch, widest + MCU_BYTES, 1);
    splice->writer = (Writer){.at = scratch_take(scratch, total + 8, 1), .capacity = 8 * total};
    return splice->stretch && splice->writer.at;
}

static uint8_t *put(uint8_t *to, const void *from, Size size) {
    memcpy(to, from, size);
    return to + size;
}

static uint8_t *put_two_bytes(uint8_t *to, Size value) {
    return put(to, (uint8_t[]){(uint8_t)(value >> 8), (uint8_t)value}, 2);
}

static uint8_t *put_tables(uint8_t *to, const Frame *frame) {
    bool written[2][4] = {0};
    for (int c = 0; c < frame->components; c++) {
        for (int ac = 0; ac < 2; ac++) {
            int index = frame->uses[c][ac];
            const Table *table = &frame->tables[ac][index];
            if (written[ac][index])
                continue;
            written[ac][index] = true;
            to = put_two_bytes(put_two_bytes(to, 0xFF00 | DHT), 19 + table->total);
            *to++ = (uint8_t)(ac << 4 | index);
            to = put(put(to, table->counts, 16), table->symbols, table->total);
        }
    }
    return to;
}

static uint8_t *put_stuffed(uint8_t *to, const uint8_t *from, const uint8_t *end) {
    for (const uint8_t *found; (found = memchr(from, 0xFF, end - from)); from = found + 1) {
        to = put(to, from, found + 1 - from);
        *to++ = 0;
    }
    return put(to, from, end - from);
}

static Span write_file(const Splice *splice, Scratch *scratch) {
    const Frame *frame = &splice->frame;
    Size scan_size = splice->writer.bit >> 3;
    Size tail = TAIL_BYTES * (frame->across * frame->down + frame->components - 1);
    Size size = 4 + frame->frame_header.size + 2 * MOST_COMPONENTS * (5 + sizeof(Table)) +
                frame->scan_header.size + 2 * scan_size + tail;
    for (int i = 0; i < frame->kept_count; i++)
        size += frame->kept[i].size;
    uint8_t *file = scratch_take(scratch, size, 1), *to = file;
    if (!file)
        return (Span){0};
    to = put_two_bytes(to, 0xFF00 | SOI);
    for (int i = 0; i < frame->kept_count; i++)
        to = put(to, frame->kept[i].at, frame->kept[i].size);
    uint8_t *dimensions = to + 5;
    to = put(to, frame->frame_header.at, frame->frame_header.size);
    put_two_bytes(put_two_bytes(dimensions, splice->down.pixels), splice->across.pixels);
    to = put(put_tables(to, frame), frame->scan_header.at, frame->scan_header.size);
    to = put_stuffed(to, splice->writer.at, splice->writer.at + scan_size);
    to = put_two_bytes(to, 0xFF00 | EOI);
    memset(to, 0, tail);
    return (Span){file, to + tail - file};
}

static bool is_within(Size start, Size length, Size size) {
    return start >= 0 && length >= 1 && start <= size - length;
}

Span splice_jpeg(Span file, Span marks, Box *box, Scratch *scratch) {
    Splice splice;
    Frame *frame = &splice.frame;
    if (!read_frame(file, frame) || !is_within(box->left, box->width, frame->width) ||
        !is_within(box->top, box->height, frame->height))
        return (Span){0};
    splice.layout = lay_out_marks(frame);
    splice.marks = marks.at;
    if (marks.size != splice.layout.size ||
        memcmp(marks.at, &splice.layout.stamp, sizeof splice.layout.stamp))
        return (Span){0};
    splice.across = extent_for(&box->left, box->width, frame->width, frame->across);
    splice.down = extent_for(&box->top, box->height, frame->height, frame->down);
    Size mcus = (splice.across.end - splice.across.first) * (splice.down.end - splice.down.first);
    if (mcus > LARGEST_SHARE * frame->columns * frame->rows ||
        !make_codes(frame, false, &splice.codes, scratch) || !take_memory(&splice, scratch))
        return (Span){0};
    for (int c = 0; c < frame->components; c++) {
        Table *table = &frame->tables[0][frame->uses[c][0]];
        if (!complete_dc_table(table))
            return (Span){0};
        spell_dc_table(table, &splice.writer.words[c]);
    }
    return BEST(copy_scan)(&splice) ? write_file(&splice, scratch) : (Span){0};
}

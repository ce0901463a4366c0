/* Writes a JPEG as the kernels want it: its tables parsed, and its scan without stuffing. */
#include "jpeg.h"
#include "packet.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

/* These bound how long one thread block can take over one file. */
#define MOST_PIXELS (1 << 25)
#define MOST_SCAN_BYTES (1 << 23)
#define MOST_INTERVAL_BITS (1 << 19) /* one thread decodes each restart interval */
#define LEAST_WIDTH 5 /* libjpeg-turbo does not blend the chroma of narrower images */

enum { DQT = 0xDB, APP14 = 0xEE };

/* libjpeg-turbo takes three channels for RGB if they are named so, or if Adobe's marker says so. */
static bool may_be_rgb(const Frame *frame) {
    bool found = frame->components == 3 && frame->frame_header.at[10] == 'R';
    for (int i = 0; i < frame->kept_count && frame->components == 3; i++)
        found |= frame->kept[i].at[1] == APP14 && frame->kept[i].at[15] == 0;
    return found;
}

static Size intervals_of(const Frame *frame) {
    return frame->restart ? divide_up(frame->columns * frame->rows, frame->restart) : 1;
}

static Size scan_offset(const Frame *frame) {
    return round_up(sizeof(Jpeg) + 4 * (intervals_of(frame) + 1), 16);
}

static Size packed_size(Span file, Frame *frame) {
    if (!read_frame(file, frame))
        return frame->is_progressive ? PACK_PROGRESSIVE : PACK_UNUSUAL;
    if (may_be_rgb(frame) || frame->width < LEAST_WIDTH)
        return PACK_UNUSUAL;
    Size intervals = intervals_of(frame), scan = frame->scan.size;
    if (frame->width * frame->height > MOST_PIXELS || scan > MOST_SCAN_BYTES ||
        (intervals > 1 && 8 * scan / intervals > MOST_INTERVAL_BITS / 2))
        return PACK_LARGE;
    return scan_offset(frame) + round_up(scan + SCAN_PADDING, 16);
}

Size packed_jpeg_size(Span file, Size width, Size height) {
    Frame frame;
    Size size = packed_size(file, &frame);
    return size > 0 && (frame.width != width || frame.height != height) ? PACK_UNUSUAL : size;
}

static void copy_quantizers(const Frame *frame, Jpeg *jpeg) {
    static const uint8_t zigzag[64] = ZIGZAG;
    for (int i = 0; i < frame->kept_count; i++) {
        const uint8_t *table = frame->kept[i].at + 4, *end = table + frame->kept[i].size - 4;
        for (; frame->kept[i].at[1] == DQT && table < end; table += *table >> 4 ? 129 : 65)
            for (int c = 0; c < frame->components; c++)
                for (int k = 0; k < 64 && frame->frame_header.at[12 + 3 * c] == (*table & 15); k++)
                    jpeg->quantizers[c][zigzag[k]] =
                        *table >> 4 ? table[1 + 2 * k] << 8 | table[2 + 2 * k] : table[1 + k];
    }
}

/* The MCUs on one axis that hold some pixels, and the chroma that is blended into those. */
static void keep_mcus(Size start, Size length, int blocks, Size all, int *first, int *count) {
    Size border = blocks == 2 ? 2 : 0;
    *first = (int)(most(start - border, 0) / (8 * blocks));
    *count = (int)least(divide_up(start + length + border, 8 * blocks), all) - *first;
}

/* Both copy up to the next marker, and leave `*at` there. The target has room to spare. */

static uint8_t *copy_run_plain(const uint8_t **at, const uint8_t *end, uint8_t *to) {
    for (const uint8_t *from = *at;; from += 2) {
        const uint8_t *found = memchr(from, 0xFF, end - from);
        Size plain = (found ? found : end) - from;
        memcpy(to, from, plain);
        to += plain, from += plain;
        if (end - from < 2 || from[1]) {
            *at = from;
            return to;
        }
        *to++ = 0xFF;
    }
}

#if HAVE_AVX2
AVX2 static uint8_t *copy_run_avx2(const uint8_t **at, const uint8_t *end, uint8_t *to) {
    const __m256i ones = _mm256_set1_epi8(-1);
    const uint8_t *from = *at;
    while (end - from > 64) {
        __m256i low = _mm256_loadu_si256((const __m256i *)from);
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + 32));
        _mm256_storeu_si256((__m256i *)to, low);
        _mm256_storeu_si256((__m256i *)(to + 32), high);
        uint64_t found = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(low, ones)) |
                         (uint64_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(high, ones)) << 32;
        if (!found) {
            from += 64, to += 64;
            continue;
        }
        Size plain = _tzcnt_u64(found);
        if (from[plain + 1])
            break;
        from += plain + 2, to += plain + 1;
    }
    *at = from;
    return copy_run_plain(at, end, to);
}
#endif

/* False unless each restart marker comes in its turn, and the file's end marker after them. */
static bool copy_scan(const Frame *frame, Size intervals, uint8_t *starts, uint8_t *scan) {
    const uint8_t *at = frame->scan.at, *end = at + frame->scan.size;
    uint8_t *to = scan;
    uint32_t start = 0;
    memcpy(starts, &start, 4);
    for (Size i = 1; i <= intervals; i++, at += 2) {
        to = BEST(copy_run)(&at, end, to);
        uint32_t next = (uint32_t)(8 * (to - scan));
        if (end - at < 2 || at[1] != (i == intervals ? EOI : RST0 + (i - 1) % 8) ||
            (intervals > 1 && next - start > MOST_INTERVAL_BITS))
            return false;
        memcpy(starts + 4 * i, &next, 4);
        start = next;
    }
    memset(to, 0, SCAN_PADDING);
    return true;
}

Size pack_jpeg(Span file, Box box, uint8_t *target, Size room) {
    Frame frame;
    Size size = packed_size(file, &frame);
    if (size < 0 || size > room || least(box.left, box.top) < 0 || least(box.width, box.height) < 1 ||
        box.left > frame.width - box.width || box.top > frame.height - box.height)
        return -1;
    Jpeg jpeg = {
        .width = (int)frame.width, .height = (int)frame.height, .components = frame.components,
        .across = frame.across, .down = frame.down,
        .columns = (int)frame.columns, .rows = (int)frame.rows,
        .interval = (int)frame.restart, .intervals = (int)intervals_of(&frame),
        .scan = (int)scan_offset(&frame),
    };
    keep_mcus(box.left, box.width, frame.across, frame.columns, &jpeg.first_column,
              &jpeg.kept_columns);
    keep_mcus(box.top, box.height, frame.down, frame.rows, &jpeg.first_row, &jpeg.kept_rows);
    copy_quantizers(&frame, &jpeg);
    for (int c = 0; c < frame.components; c++)
        for (int ac = 0; ac < 2; ac++) {
            const Table *table = &frame.tables[ac][frame.uses[c][ac]];
            memcpy(jpeg.tables[c][ac].counts, table->counts, sizeof table->counts);
            memcpy(jpeg.tables[c][ac].symbols, table->symbols, sizeof table->symbols);
        }
    jpeg.is_damaged = !copy_scan(&frame, jpeg.intervals, target + sizeof jpeg, target + jpeg.scan);
    memcpy(target, &jpeg, sizeof jpeg);
    Size blocks = frame.across * frame.down + frame.components - 1;
    return WORKSPACE_PER_BLOCK * blocks * jpeg.kept_columns * jpeg.kept_rows;
}

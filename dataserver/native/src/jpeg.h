/* The parts of crop-only JPEG decoding.
 *
 * The scan is a row-by-row run of MCUs, each a few Huffman-coded blocks. In the file it is
 * "stuffed": a zero follows each 0xFF, and restart markers may lie between MCUs. The walk and the
 * splice work on an unstuffed copy, which has neither. */
#ifndef DATASERVER_JPEG_H
#define DATASERVER_JPEG_H

#include "native.h"

#define MOST_COMPONENTS 3
#define MOST_BLOCKS 6 /* in an MCU */
#define MOST_KEPT 12
#define DC_CATEGORIES 12
#define MOST_AC_BITS 10
/* More than an MCU can take, with the reader's look-ahead. So many bytes follow an unstuffed scan,
 * so that the position need be checked only once an MCU. */
#define MCU_BYTES 1536

enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, RST0 = 0xD0, SOI = 0xD8, EOI = 0xD9, SOS = 0xDA };

/* A Huffman table as the file gives it: how many codes each length from 1 to 16 has. */
typedef struct {
    uint8_t counts[16], symbols[256];
    int total;
} Table;

typedef struct {
    Size width, height;
    int components;
    int across, down;             /* the first component's blocks in an MCU; the others have one */
    Size columns, rows;           /* of MCUs */
    Size restart;                 /* MCUs from one restart marker to the next, or 0 */
    Table tables[2][4];           /* DC, then AC */
    int uses[MOST_COMPONENTS][2]; /* each component's DC and AC table */
    Span frame_header, scan_header;
    Span kept[MOST_KEPT]; /* the other segments that bear on the pixels */
    int kept_count;
    Span scan;           /* to the end of the file */
    bool is_progressive; /* which is then why it was turned down */
} Frame;

/* jpeg_header.c: false for any header that libjpeg-turbo would refuse or warn about, and for
 * every kind of file but one sequential Huffman scan of 8-bit grey or three-channel samples. */
bool read_frame(Span file, Frame *frame);

/* jpeg_huffman.c */

#define STEP_BITS 9
#define LEAP_BITS 12
/* A step is the bits that a symbol and its value take, plus STEP_UNIT times the DC category or the
 * number of coefficients passed. A leap is the sum of the steps whose codes fit in LEAP_BITS. */
#define STEP_UNIT 64
#define NO_STEP (256 * STEP_UNIT) /* the code is too long for the table, or not valid */
#define END_OF_BLOCK (512 * STEP_UNIT)

typedef struct {
    uint16_t steps[1 << STEP_BITS];
    uint16_t by_symbol[256]; /* in the order of the codes */
    int32_t ends[17];        /* for each length, the first 16 bits that are past its codes */
    int32_t firsts[17];      /* for each length, its first symbol's index less its first code */
    uint16_t *leaps;         /* NULL unless asked for */
} Code;

typedef struct {
    const Code *dc[MOST_COMPONENTS], *ac[MOST_COMPONENTS];
    int components, first_blocks;
} Codes;

/* Leaps make a long walk faster, but take time to work out. */
bool make_codes(const Frame *frame, bool with_leaps, Codes *codes, Scratch *scratch);
unsigned long_step(const Code *code, uint64_t window);

/* Gives every DC category a code, leaving the existing codes as they are. False without room. */
bool complete_dc_table(Table *table);
typedef struct {
    uint16_t bits[DC_CATEGORIES];
    uint8_t lengths[DC_CATEGORIES];
} DcWords;
void spell_dc_table(const Table *table, DcWords *words);

/* jpeg_marks.c */

#define DC_BITS 11
#define DC_LIMIT (1 << (DC_BITS - 1)) /* 8-bit samples give DC values from -1024 to 1023 */

/* The decoder's state between two MCUs, before any restart that is due there. */
typedef struct {
    Size bit;
    int dc[MOST_COMPONENTS];
} Place;

/* Marks are the places of every `spacing`th MCU of each row and of the scan's end, with `bit`
 * counted in the stuffed scan. They follow a stamp that ties them to their file. */
typedef struct {
    Size spacing, per_row, count;
    int components, bytes; /* of one mark */
    Size size;             /* of them all */
    uint64_t stamp;
} Layout;

Layout lay_out_marks(const Frame *frame);
void put_mark(const Layout *layout, uint8_t *marks, Size index, Size bit, const int *dc);
Place get_mark(const Layout *layout, const uint8_t *marks, Size index);

/* Copies `stuffed` to `to` until it ends or has a marker other than a restart. Returns the bytes
 * written, and leaves `stuffed` at what remains. */
Size unstuff(Span *stuffed, uint8_t *to);

/* Reading an unstuffed scan */

INLINE uint64_t big_endian(uint64_t word) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

/* At least 57 bits of the scan, the first in the highest place. */
INLINE uint64_t window_at(const uint8_t *scan, Size bit) {
    uint64_t word;
    memcpy(&word, scan + (bit >> 3), sizeof word);
    return big_endian(word) << (bit & 7);
}

/* The readers keep `*window` holding at least LEAP_BITS bits from `*bit` on. With those to hand,
 * a table look-up need not wait for the fresh bits to load. They are false for a bad code. */

INLINE unsigned step_at(const Code *code, uint64_t window, uint64_t fresh) {
    unsigned step = code->steps[window >> (64 - STEP_BITS)];
    return UNLIKELY(step == NO_STEP) ? long_step(code, fresh) : step;
}

INLINE uint64_t take(unsigned step, uint64_t window, Size *bit) {
    *bit += step % STEP_UNIT;
    return window << step % STEP_UNIT;
}

INLINE bool read_dc(const Code *code, const uint8_t *scan, Size *bit, uint64_t *window, int *dc) {
    uint64_t fresh = window_at(scan, *bit);
    unsigned step = step_at(code, *window, fresh);
    if (UNLIKELY(step == NO_STEP))
        return false;
    int all = (1 << step / STEP_UNIT) - 1, value = (int)(fresh >> (64 - step % STEP_UNIT)) & all;
    *dc += value - (all & -(value <= all >> 1));
    *window = take(step, fresh, bit);
    return true;
}

INLINE bool skip_ac(const Code *code, bool leap, const uint8_t *scan, Size *bit, uint64_t *window) {
    unsigned next = 1, step; /* the next coefficient */
    for (;;) {
        uint64_t fresh = window_at(scan, *bit);
        if (leap) {
            for (;;) { /* a leap takes 22 bits at most, so one load serves two */
                step = code->leaps[*window >> (64 - LEAP_BITS)];
                if ((next += step / STEP_UNIT) >= 64)
                    break;
                fresh = take(step, fresh, bit);
                step = code->leaps[fresh >> (64 - LEAP_BITS)];
                if ((next += step / STEP_UNIT) >= 64)
                    break;
                *window = take(step, fresh, bit);
                fresh = window_at(scan, *bit);
            }
            /* A full block has no end code, so a leap over its end took in the next block. */
            if (LIKELY((next - END_OF_BLOCK / STEP_UNIT < 64) | (next == 64))) {
                *window = take(step, fresh, bit);
                return true;
            }
            next -= step / STEP_UNIT;
            *window = fresh;
            fresh = window_at(scan, *bit);
        }
        step = step_at(code, *window, fresh);
        *window = take(step, fresh, bit);
        if ((next += step / STEP_UNIT) >= 64)
            return next == 64 || step >= END_OF_BLOCK;
    }
}

/* Moves past one MCU. False if it is not sound or ends after `end`. */
INLINE bool pass_mcu(const Codes *codes, bool leap, const uint8_t *scan, Size end, Place *place) {
    Size bit = place->bit;
    uint64_t window = window_at(scan, bit);
    for (int block = 1 - codes->first_blocks; block < codes->components; block++) {
        int c = block < 0 ? 0 : block;
        if (!read_dc(codes->dc[c], scan, &bit, &window, &place->dc[c]) ||
            place->dc[c] < -DC_LIMIT || place->dc[c] >= DC_LIMIT ||
            !skip_ac(codes->ac[c], leap, scan, &bit, &window))
            return false;
    }
    place->bit = bit;
    return bit <= end;
}

INLINE bool restarts_at(const Frame *frame, Size mcu) {
    return frame->restart && mcu && mcu % frame->restart == 0;
}

INLINE Place restarted(Place place) { return (Place){.bit = round_up(place.bit, 8)}; }

#endif

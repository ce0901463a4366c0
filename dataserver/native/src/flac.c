/* Decodes a window of a usual FLAC file (RFC 9639) from only the frames that hold it.
 * It gives up on anything unusual or damaged, and libsndfile then has the last word. */
#include "native.h"

enum { MOST_ORDER = 32, MOST_PROBES = 64 };
enum { LEFT_SIDE = 8, SIDE_RIGHT, MID_SIDE };

typedef struct {
    Span file;
    Size first_frame, block, length;
    int channels, bits;
} Stream;

typedef struct {
    Size at, body, number, count;
    int assignment;
} Frame;

/* Bits beyond the file's end read as zeros, and `is_within` tells of that. */
typedef struct {
    Span file;
    uint64_t place;
} FlacBits;

static uint16_t crc_tables[8][256];

__attribute__((constructor)) static void fill_crc_tables(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint16_t crc = byte << 8;
        for (int table = 0; table < 8; table++) {
            for (int bit = 0; bit < 8; bit++)
                crc = crc << 1 ^ (crc & 0x8000 ? 0x8005 : 0);
            crc_tables[table][byte] = crc;
        }
    }
}

static uint16_t crc16(const uint8_t *at, Size size) {
    uint16_t crc = 0;
    for (; size >= 8; at += 8, size -= 8) {
        crc = crc_tables[7][at[0] ^ crc >> 8] ^ crc_tables[6][at[1] ^ (crc & 255)];
        for (int i = 2; i < 8; i++)
            crc ^= crc_tables[7 - i][at[i]];
    }
    while (size--)
        crc = crc << 8 ^ crc_tables[0][*at++ ^ crc >> 8];
    return crc;
}

static uint8_t crc8(const uint8_t *at, Size size) {
    uint8_t crc = 0;
    while (size--) {
        crc ^= *at++;
        for (int bit = 0; bit < 8; bit++)
            crc = crc << 1 ^ (crc & 0x80 ? 7 : 0);
    }
    return crc;
}

INLINE bool is_within(const FlacBits *bits) { return bits->place <= 8 * (uint64_t)bits->file.size; }

/* At least the first 57 bits are valid. */
INLINE uint64_t peek(const FlacBits *bits) {
    uint64_t word = 0, byte = bits->place / 8, size = bits->file.size;
    if (LIKELY(byte + 8 <= size))
        memcpy(&word, bits->file.at + byte, 8);
    else if (byte < size)
        memcpy(&word, bits->file.at + byte, size - byte);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << bits->place % 8;
}

INLINE uint64_t take(FlacBits *bits, int count) {
    uint64_t value = peek(bits) >> 1 >> (63 - count);
    bits->place += count;
    return value;
}

INLINE int32_t take_signed(FlacBits *bits, int count) {
    int64_t value = count ? (int64_t)peek(bits) >> (64 - count) : 0;
    bits->place += count;
    return value;
}

INLINE uint64_t take_unary(FlacBits *bits) {
    uint64_t zeros = 0;
    while (!take(bits, 1) && is_within(bits))
        zeros++;
    return zeros;
}

static bool read_stream(Span file, Stream *stream) {
    if (file.size < 42 || memcmp(file.at, "fLaC", 4) || file.at[4] & 127)
        return false;
    FlacBits bits = {file, 64};
    Size smallest = take(&bits, 16), largest = take(&bits, 16), at = 4;
    bits.place += 24 + 24 + 20;
    *stream = (Stream){.file = file, .block = largest};
    stream->channels = take(&bits, 3) + 1;
    stream->bits = take(&bits, 5) + 1;
    stream->length = take(&bits, 36);
    for (bool is_last = false; !is_last;) {
        if (at > file.size - 4)
            return false;
        is_last = file.at[at] & 128;
        at += 4 + (file.at[at + 1] << 16 | file.at[at + 2] << 8 | file.at[at + 3]);
    }
    stream->first_frame = at;
    return smallest == largest && largest >= 16 && stream->bits % 8 == 0 && stream->bits <= 24;
}

static bool read_header(const Stream *stream, Size at, Frame *frame) {
    static const int widths[8] = {0, 8, 12, -1, 16, 20, 24, 32};
    FlacBits bits = {stream->file, 8 * (uint64_t)at};
    if (take(&bits, 16) != 0xFFF8)
        return false;
    int size = take(&bits, 4), rate = take(&bits, 4), assignment = take(&bits, 4);
    int width = widths[take(&bits, 3)], reserved = take(&bits, 1);
    int channels = assignment < LEFT_SIDE ? assignment + 1 : assignment <= MID_SIDE ? 2 : 0;
    /* The frame's number is coded as UTF-8 codes a character. */
    int ones = __builtin_clzll(~peek(&bits) | 1);
    if (!size || rate == 15 || reserved || channels != stream->channels || ones == 1 || ones > 6 ||
        (width && width != stream->bits))
        return false;
    Size number = take(&bits, 8) & 127 >> ones;
    for (int byte = 1; byte < ones; byte++)
        number = number << 6 | (take(&bits, 8) & 63);
    Size count = size == 1   ? 192
                 : size <= 5 ? 144 << size
                 : size <= 7 ? (Size)take(&bits, 8 * (size - 5)) + 1
                             : 1 << size;
    bits.place += 8 + (rate == 12 ? 8 : rate > 12 ? 16 : 0);
    *frame = (Frame){at, bits.place / 8, number, count, assignment};
    Size left = stream->length - number * stream->block;
    return is_within(&bits) && count == least(left, stream->block) &&
           !crc8(stream->file.at + at, frame->body - at);
}

/* An interpolation search. The frames from `low_number` to `high_number` start in low to high. */
static bool find_frame(const Stream *stream, Size wanted, Frame *frame) {
    const uint8_t *file = stream->file.at;
    Size low = stream->first_frame, high = stream->file.size, low_number = 0;
    Size high_number = divide_up(stream->length, stream->block);
    for (int probe = 0; probe < MOST_PROBES && low < high; probe++) {
        Size before = most(wanted - low_number - 1, 0);
        Size guess = low + (high - low) / (high_number - low_number) * before;
        const uint8_t *at = memchr(file + guess, 0xFF, high - guess);
        while (at && !read_header(stream, at - file, frame))
            at = memchr(at + 1, 0xFF, file + high - at - 1);
        if (at && frame->number == wanted)
            return true;
        if (at && frame->number < wanted) {
            low = frame->body;
            low_number = frame->number + 1;
        } else {
            high = guess;
            high_number = at ? frame->number : high_number;
        }
    }
    return false;
}

INLINE bool read_residuals(FlacBits *from, int32_t *values, Size count, int order) {
    FlacBits bits = *from;
    int method = take(&bits, 2), partitions = 1 << take(&bits, 4);
    Size each = count / partitions, n = order;
    if (method > 1 || count % partitions || each < order)
        return false;
    for (Size end = each; end <= count && is_within(&bits); end += each) {
        int low_bits = take(&bits, 4 + method);
        if (low_bits == (16 << method) - 1)
            for (int width = take(&bits, 5); n < end; n++)
                values[n] = take_signed(&bits, width);
        while (n < end) {
            uint64_t word = peek(&bits), folded;
            Size begun = n;
            int used = 0;
            for (; n < end; n++) {
                int zeros = __builtin_clzll(word | 1), size = zeros + 1 + low_bits;
                if (used + size > 57)
                    break;
                folded = (word >> (64 - size)) + (uint64_t)(zeros - 1) * (1u << low_bits);
                values[n] = folded >> 1 ^ -(folded & 1);
                word <<= size;
                used += size;
            }
            bits.place += used;
            if (UNLIKELY(n == begun)) { /* This code is longer than a word. */
                folded = take_unary(&bits) << low_bits;
                folded |= take(&bits, low_bits);
                values[n++] = folded >> 1 ^ -(folded & 1);
            }
        }
    }
    *from = bits;
    return is_within(&bits);
}

INLINE void predict(int32_t *restrict values, Size count, const int32_t *restrict weights,
                    int order, int shift) {
    for (Size n = order; n < count; n++) {
        int64_t sum = 0;
        for (int back = order; back > 0; back--)
            sum += (int64_t)weights[back - 1] * values[n - back];
        values[n] += sum >> shift;
    }
}

/* Only the first `needed` values are finished. */
INLINE bool read_subframe(FlacBits *bits, int32_t *values, Size count, Size needed, int width) {
    static const int32_t fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    int type = take(bits, 7), shift = 0;
    uint64_t wasted = take(bits, 1) ? take_unary(bits) + 1 : 0;
    bool is_known = type < 2 || (type >= 8 && type <= 12) || (type >= 32 && type < 64);
    if (!is_known || wasted >= (uint64_t)width)
        return false;
    width -= wasted;
    if (type < 2) {
        for (Size n = 0; n < count; n++)
            values[n] = type || !n ? take_signed(bits, width) : values[0];
    } else {
        int order = type < 32 ? type - 8 : type - 31;
        int32_t weights[MOST_ORDER];
        if (order > count)
            return false;
        for (int n = 0; n < order; n++)
            values[n] = take_signed(bits, width);
        int precision = type < 32 ? 0 : take(bits, 4) + 1;
        if (precision && (precision == 16 || (shift = take_signed(bits, 5)) < 0))
            return false;
        for (int n = 0; n < order; n++)
            weights[n] = precision ? take_signed(bits, precision) : fixed[order][n];
        if (!read_residuals(bits, values, count, order))
            return false;
#define ORDER(n) case n: predict(values, needed, weights, n, shift); break;
        switch (order) { /* A known order unrolls the loop. */
            ORDER(1) ORDER(2) ORDER(3) ORDER(4) ORDER(5) ORDER(6) ORDER(7) ORDER(8)
            ORDER(9) ORDER(10) ORDER(11) ORDER(12)
        default:
            predict(values, needed, weights, order, shift);
        }
    }
    uint32_t excess = 0;
    for (Size n = 0; n < needed; n++) {
        excess |= ((uint32_t)values[n] + (1u << (width - 1))) >> width;
        values[n] = (uint32_t)values[n] << wasted;
    }
    return !excess;
}

/* Returns where the next frame starts, or 0. */
INLINE Size read_frame(const Stream *stream, const Frame *frame, int32_t *values, Size needed) {
    FlacBits bits = {stream->file, 8 * (uint64_t)frame->body};
    int side = frame->assignment < LEFT_SIDE ? -1 : frame->assignment != SIDE_RIGHT;
    for (int channel = 0; channel < stream->channels; channel++)
        if (!read_subframe(&bits, values + channel * stream->block, frame->count, needed,
                           stream->bits + (channel == side)))
            return 0;
    bits.place += 16 + -bits.place % 8;
    if (!is_within(&bits) || crc16(stream->file.at + frame->at, bits.place / 8 - frame->at))
        return 0;
    for (Size n = 0; side >= 0 && n < needed; n++) {
        int32_t *left = values + n, *right = left + stream->block;
        if (frame->assignment == MID_SIDE)
            *left += (*right + 1) >> 1;
        if (frame->assignment == SIDE_RIGHT)
            *left += *right;
        else
            *right = *left - *right;
    }
    return bits.place / 8;
}

INLINE bool read_window(const Stream *stream, Size start, Size count, int32_t *values,
                        uint8_t *target) {
    Frame frame;
    float scale = 1.0f / (1 << (stream->bits - 1));
    if (!find_frame(stream, start / stream->block, &frame))
        return false;
    for (Size done = 0;;) {
        Size first = start + done - frame.number * stream->block, number = frame.number;
        Size needed = least(first + count - done, frame.count);
        Size next = read_frame(stream, &frame, values, needed);
        if (!next)
            return false;
        for (int channel = 0; channel < stream->channels; channel++) {
            const int32_t *own = values + channel * stream->block + first;
            uint8_t *row = target + 4 * (channel * count + done);
            for (Size n = 0; n < needed - first; n++) {
                float sample = own[n] * scale;
                memcpy(row + 4 * n, &sample, 4);
            }
        }
        if ((done += needed - first) == count)
            return true;
        if (!read_header(stream, next, &frame) || frame.number != number + 1)
            return false;
    }
}

static bool window_plain(const Stream *stream, Size start, Size count, int32_t *values,
                         uint8_t *target) {
    return read_window(stream, start, count, values, target);
}

#if HAVE_AVX2
AVX2 static bool window_avx2(const Stream *stream, Size start, Size count, int32_t *values,
                             uint8_t *target) {
    return read_window(stream, start, count, values, target);
}
#endif

bool flac_window(Span file, Size start, Size count, int channels, uint8_t *target,
                 Scratch *scratch) {
    Stream stream;
    if (!read_stream(file, &stream) || stream.channels != channels || start < 0 || count < 1 ||
        start > stream.length - count)
        return false;
    int32_t *values = scratch_take(scratch, channels * stream.block, sizeof *values);
    return values && BEST(window)(&stream, start, count, values, target);
}

/* Reads a JPEG's header. A file with marks never meets the decoder whole, so this must turn down
 * whatever the decoder would object to. When in doubt, it does. */
#include "jpeg.h"

#define LONGEST_JPEG_SIDE 65500
#define LONGEST_SCAN (1 << 27) /* bytes; a bit's position then fits in a mark */

enum { DQT = 0xDB, DRI = 0xDD, APP0 = 0xE0, APP2 = 0xE2, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE };

typedef struct {
    Frame *frame;
    uint8_t ids[MOST_COMPONENTS];
    unsigned quantisers_used, quantisers_given; /* a bit each */
    int profile_parts, profile_parts_seen;
    Size profile_size;
} Header;

static Size two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

static bool begins(Span body, const char *name, Size length, Size least_size) {
    return body.size >= least_size && !memcmp(body.at, name, length);
}

static bool keep(Frame *frame, Span segment) {
    if (frame->kept_count == MOST_KEPT)
        return false;
    frame->kept[frame->kept_count++] = segment;
    return true;
}

/* Grey is one block an MCU, whatever it claims. Colour is 4:4:4, 4:2:2, 4:2:0, 4:4:0 or 4:1:1. */
static bool read_sampling(Frame *frame, int component, int sampling) {
    int across = sampling >> 4, down = sampling & 15;
    if (frame->components == 1) {
        frame->across = frame->down = 1;
        return across >= 1 && across <= 4 && down >= 1 && down <= 4;
    }
    if (component)
        return sampling == 0x11;
    frame->across = across;
    frame->down = down;
    return ((across == 1 || across == 2) && (down == 1 || down == 2)) || sampling == 0x41;
}

static bool read_frame_header(Header *header, Span body) {
    Frame *frame = header->frame;
    if (frame->components || body.size < 6 || body.at[0] != 8)
        return false;
    frame->height = two_bytes(body.at + 1);
    frame->width = two_bytes(body.at + 3);
    frame->components = body.at[5];
    if ((frame->components != 1 && frame->components != 3) ||
        body.size != 6 + 3 * frame->components || least(frame->width, frame->height) < 1 ||
        most(frame->width, frame->height) > LONGEST_JPEG_SIDE)
        return false;
    for (int c = 0; c < frame->components; c++) {
        const uint8_t *component = body.at + 6 + 3 * c;
        int quantiser = component[2];
        if (memchr(header->ids, component[0], c) || !read_sampling(frame, c, component[1]) ||
            quantiser > 3)
            return false;
        header->ids[c] = component[0];
        header->quantisers_used |= 1u << quantiser;
    }
    frame->columns = divide_up(frame->width, 8 * frame->across);
    frame->rows = divide_up(frame->height, 8 * frame->down);
    return true;
}

static bool read_quantisers(Header *header, Span body) {
    Size at = 0;
    while (at < body.size) {
        int wide = body.at[at] >> 4, index = body.at[at] & 15;
        if (wide > 1 || index > 3)
            return false;
        header->quantisers_given |= 1u << index;
        at += wide ? 129 : 65;
    }
    return at == body.size;
}

static bool read_tables(Frame *frame, Span body) {
    for (Size at = 0; at < body.size;) {
        int kind = body.at[at] >> 4, index = body.at[at] & 15;
        if (kind > 1 || index > 3 || body.size - at < 17)
            return false;
        Table *table = &frame->tables[kind][index];
        memcpy(table->counts, body.at + at + 1, 16);
        at += 17;
        table->total = 0;
        for (int i = 0; i < 16; i++)
            table->total += table->counts[i];
        if (table->total > least(256, body.size - at))
            return false;
        memcpy(table->symbols, body.at + at, table->total);
        at += table->total;
    }
    return true;
}

/* The codes must fit, with the one of all ones left free. */
static bool is_sound(const Table *table, bool dc) {
    int32_t used = 0;
    for (int i = 0; i < 16; i++)
        used += table->counts[i] << (15 - i);
    for (int i = 0; dc && i < table->total; i++)
        if (table->symbols[i] > 15)
            return false;
    return table->total && used < 1 << 16;
}

static bool read_scan_header(Header *header, Span body) {
    Frame *frame = header->frame;
    if (!frame->components || body.size != 4 + 2 * frame->components ||
        body.at[0] != frame->components || memcmp(body.at + body.size - 3, "\0\x3f\0", 3))
        return false;
    for (int c = 0; c < frame->components; c++) {
        int dc = body.at[2 + 2 * c] >> 4, ac = body.at[2 + 2 * c] & 15;
        if (body.at[1 + 2 * c] != header->ids[c] || dc > 3 || ac > 3 ||
            !is_sound(&frame->tables[0][dc], true) || !is_sound(&frame->tables[1][ac], false))
            return false;
        frame->uses[c][0] = dc;
        frame->uses[c][1] = ac;
    }
    return !(header->quantisers_used & ~header->quantisers_given) &&
           header->profile_parts_seen == header->profile_parts &&
           (!header->profile_parts || header->profile_size);
}

/* A colour profile changes no pixel, but a decoder warns if its parts do not add up. */
static bool read_profile_part(Header *header, Span body) {
    if (!header->profile_parts_seen)
        header->profile_parts = body.at[13];
    header->profile_size += body.size - 14;
    return body.at[12] == ++header->profile_parts_seen && body.at[13] == header->profile_parts;
}

static bool read_segment(Header *header, int marker, Span segment) {
    Frame *frame = header->frame;
    Span body = {segment.at + 4, segment.size - 4};
    switch (marker) {
    case SOF0:
    case SOF1: frame->frame_header = segment; return read_frame_header(header, body);
    case SOF2: frame->is_progressive = true; return false;
    case SOS: frame->scan_header = segment; return read_scan_header(header, body);
    case DHT: return read_tables(frame, body);
    case DQT: return read_quantisers(header, body) && keep(frame, segment);
    case DRI:
        if (body.size == 2)
            frame->restart = two_bytes(body.at);
        return body.size == 2;
    /* These two say whether the channels are RGB or YCbCr. */
    case APP0: return !begins(body, "JFIF", 5, 14) || (body.at[5] == 1 && keep(frame, segment));
    case APP14: return !begins(body, "Adobe", 5, 12) || (body.at[11] <= 1 && keep(frame, segment));
    case APP2: return !begins(body, "ICC_PROFILE", 12, 14) || read_profile_part(header, body);
    default: return marker == COM || (marker >= APP0 && marker <= APP15);
    }
}

bool read_frame(Span file, Frame *frame) {
    Header header = {.frame = frame};
    memset(frame, 0, sizeof *frame);
    if (!begins(file, "\xff\xd8", 2, 2))
        return false;
    Size at = 2;
    for (int marker = SOI; marker != SOS;) {
        if (file.size - at < 4 || file.at[at] != 0xFF)
            return false;
        marker = file.at[at + 1];
        Span segment = {file.at + at, 2 + two_bytes(file.at + at + 2)};
        if (segment.size < 4 || segment.size > file.size - at ||
            !read_segment(&header, marker, segment))
            return false;
        at += segment.size;
    }
    frame->scan = (Span){file.at + at, file.size - at};
    /* A block takes two bits at least, so a small file cannot ask for much memory. */
    return frame->scan.size < LONGEST_SCAN && frame->columns * frame->rows <= 4 * frame->scan.size;
}

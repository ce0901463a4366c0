/* Huffman tables made for skipping: they tell how far to move, not what the coefficients are. */
#include "jpeg.h"

/* Symbols that no encoder of 8-bit samples writes count as damage. */
static uint16_t step_for(int symbol, int length, bool dc) {
    int zeros = symbol >> 4, bits = symbol & 15;
    if (dc)
        return symbol < DC_CATEGORIES ? length + symbol + symbol * STEP_UNIT : NO_STEP;
    if (symbol == 0)
        return length + END_OF_BLOCK;
    if (bits > MOST_AC_BITS || (bits == 0 && zeros != 15))
        return NO_STEP;
    return length + bits + (zeros + 1) * STEP_UNIT;
}

INLINE uint16_t *fill(uint16_t *at, Size count, uint16_t step) {
    for (Size i = 0; i < count; i++)
        at[i] = step;
    return at + count;
}

static void make_code(const Table *table, bool dc, Code *code) {
    uint16_t *next = code->steps;
    for (int length = 1, index = 0, word = 0; length <= 16; length++, word *= 2) {
        code->firsts[length] = index - word;
        for (int i = 0; i < table->counts[length - 1]; i++, index++, word++) {
            code->by_symbol[index] = step_for(table->symbols[index], length, dc);
            if (length <= STEP_BITS)
                next = fill(next, 1 << (STEP_BITS - length), code->by_symbol[index]);
        }
        code->ends[length] = word << (16 - length);
    }
    fill(next, code->steps + (1 << STEP_BITS) - next, NO_STEP);
    code->leaps = NULL;
}

unsigned long_step(const Code *code, uint64_t window) {
    int32_t word = (int32_t)(window >> 48);
    int length = 1;
    for (int shorter = 1; shorter <= 16; shorter++)
        length += word >= code->ends[shorter];
    return length > 16 ? NO_STEP : code->by_symbol[code->firsts[length] + (word >> (16 - length))];
}

/* The leaps for windows of `width` bits: each is a first step plus the leap for the bits that
 * remain. Those for every narrower width w are already at `narrower + (1 << w)`. */
static void make_leaps_of_width(const Table *table, const Code *code, int width,
                                const uint16_t *narrower, uint16_t *restrict leaps) {
    uint16_t *next = leaps, none = width == LEAP_BITS ? NO_STEP : 0;
    for (int length = 1, index = 0; length <= width; length++) {
        for (int i = 0; i < table->counts[length - 1]; i++) {
            uint16_t step = code->by_symbol[index++];
            int spare = width - step % STEP_UNIT;
            Size count = (Size)1 << (width - length);
            if (step >= NO_STEP || spare <= 0) {
                next = fill(next, count, step == NO_STEP ? none : step);
                continue;
            }
            Size rests = (Size)1 << spare;
            for (; count; count -= rests, next += rests)
                for (Size rest = 0; rest < rests; rest++)
                    next[rest] = step + narrower[rests + rest];
        }
    }
    fill(next, leaps + (1 << width) - next, none);
}

static bool make_leaps(const Table *table, Code *code, Scratch *scratch) {
    uint16_t narrower[1 << LEAP_BITS] = {0};
    code->leaps = scratch_take(scratch, 1 << LEAP_BITS, sizeof *code->leaps);
    for (int width = 1; code->leaps && width <= LEAP_BITS; width++)
        make_leaps_of_width(table, code, width, narrower,
                            width < LEAP_BITS ? narrower + (1 << width) : code->leaps);
    return code->leaps;
}

bool make_codes(const Frame *frame, bool with_leaps, Codes *codes, Scratch *scratch) {
    Code *made[2][4] = {0};
    codes->components = frame->components;
    codes->first_blocks = frame->across * frame->down;
    for (int c = 0; c < frame->components; c++) {
        for (int ac = 0; ac < 2; ac++) {
            const Table *table = &frame->tables[ac][frame->uses[c][ac]];
            Code **code = &made[ac][frame->uses[c][ac]];
            if (!*code) {
                if (!(*code = scratch_take(scratch, 1, sizeof(Code))))
                    return false;
                make_code(table, !ac, *code);
                if (ac && with_leaps && !make_leaps(table, *code, scratch))
                    return false;
            }
            (ac ? codes->ac : codes->dc)[c] = *code;
        }
    }
    return true;
}

/* New codes are 16 bits long, so they come after all the others. */
bool complete_dc_table(Table *table) {
    int32_t room = (1 << 16) - 1;
    for (int i = 0; i < 16; i++)
        room -= table->counts[i] << (15 - i);
    for (int category = 0; category < DC_CATEGORIES; category++) {
        if (memchr(table->symbols, category, table->total))
            continue;
        if (room-- == 0 || table->total >= 255)
            return false;
        table->symbols[table->total++] = (uint8_t)category;
        table->counts[15]++;
    }
    return true;
}

void spell_dc_table(const Table *table, DcWords *words) {
    for (int length = 1, index = 0, word = 0; length <= 16; length++, word *= 2) {
        for (int i = 0; i < table->counts[length - 1]; i++, word++) {
            int category = table->symbols[index++];
            if (category < DC_CATEGORIES) {
                words->bits[category] = (uint16_t)word;
                words->lengths[category] = (uint8_t)length;
            }
        }
    }
}

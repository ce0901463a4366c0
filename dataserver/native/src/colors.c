/* The instructions whose pixels depend on no neighbours: colours, levels and erasing. */
#include "augment.h"

#define SUMMED_AT_ONCE (1 << 16) /* So many levels fit a 32-bit sum with room to spare. */

/* The one plane of a grey image is all three. */
INLINE Channels channels_of(Planes planes, bool bgr) {
    Size last = planes.channels - 1;
    return (Channels){plane_of(planes, bgr ? last : 0), plane_of(planes, last / 2),
                      plane_of(planes, bgr ? 0 : last)};
}

INLINE int mean_luma(Channels in, Size area) {
    uint64_t total = 0;
    for (Size first = 0; first < area; first += SUMMED_AT_ONCE) {
        uint32_t sum = 0;
        for (Size i = first, end = least(area, first + SUMMED_AT_ONCE); i < end; i++)
            sum += luma_of(in.red[i], in.green[i], in.blue[i]);
        total += sum;
    }
    return mean_level(total, area);
}

INLINE void mix_channels(const Instruction *instruction, Planes from, Planes to) {
    Channels in = channels_of(from, instruction->ints[1]);
    Channels out = channels_of(to, instruction->ints[1]);
    Size area = area_of(from);
    if (instruction->op == OP_GRAY) {
        EACH(i, area) to.at[i] = luma_of(in.red[i], in.green[i], in.blue[i]);
        for (Size channel = 1; channel < to.channels; channel++)
            memcpy(plane_of(to, channel), to.at, area);
    } else if (from.channels == 1) {
        memcpy(to.at, from.at, area);
    } else if (instruction->op == OP_HUE) {
        int turn = instruction->ints[0];
        EACH_FROM(i, DONE_BY(turn_hues, in, out, area, turn), area) {
            Color color = hue_turned((Color){in.red[i], in.green[i], in.blue[i]}, turn);
            out.red[i] = color.red;
            out.green[i] = color.green;
            out.blue[i] = color.blue;
        }
    } else {
        float factor = instruction->reals[0];
        EACH_FROM(i, DONE_BY(saturate, in, out, area, factor), area) {
            int red = in.red[i], green = in.green[i], blue = in.blue[i];
            int luma = luma_of(red, green, blue);
            out.red[i] = blended(luma, red, factor);
            out.green[i] = blended(luma, green, factor);
            out.blue[i] = blended(luma, blue, factor);
        }
    }
}

static void look_up_levels(const uint8_t *restrict from, const uint8_t *restrict table,
                           uint8_t *restrict to, Size count) {
#pragma GCC unroll 8
    for (Size i = 0; i < count; i++)
        to[i] = table[from[i]];
}

INLINE void stretch(const uint8_t *from, uint8_t *to, Size area) {
    uint8_t low = 255, high = 0, table[256];
    for (Size i = 0; i < area; i++) {
        low = from[i] < low ? from[i] : low;
        high = from[i] > high ? from[i] : high;
    }
    if (high - low == 255) {
        memcpy(to, from, area);
        return;
    }
    for (int level = 0; level < 256; level++)
        table[level] = stretched(level, low, high);
    look_up_levels(from, table, to, area);
}

static void equalize(const uint8_t *from, uint8_t *to, Size area) {
    /* Neighbours are often equal, and would wait for each other if they shared a counter. */
    unsigned counts[4][256] = {0};
    uint8_t table[256];
    Size i = 0;
    for (; i + 4 <= area; i += 4)
        for (int k = 0; k < 4; k++)
            counts[k][from[i + k]]++;
    for (; i < area; i++)
        counts[0][from[i]]++;
    for (int level = 0; level < 256; level++)
        counts[0][level] += counts[1][level] + counts[2][level] + counts[3][level];
    equalizing_table(counts[0], table);
    look_up_levels(from, table, to, area);
}

INLINE void erase(const Instruction instruction, Planes planes) {
    const int *ints = instruction.ints;
    for (Size channel = 0; channel < planes.channels; channel++) {
        for (int y = 0; y < ints[3]; y++) {
            uint8_t *line = plane_of(planes, channel) + (ints[1] + y) * planes.width + ints[0];
            if (ints[4] == ERASE_NOISE)
                for (int x = 0; x < ints[2]; x++)
                    line[x] = erased_level(erased_value(&instruction, channel, x, y));
            else
                memset(line, erased_level(erased_value(&instruction, channel, 0, 0)), ints[2]);
        }
    }
}

INLINE bool adjust_colors_loops(const Instruction *instruction, Planes from, Planes to,
                                Scratch *scratch) {
    Size size = size_of(from), area = area_of(from);
    int argument = instruction->ints[0], base = 0;
    switch (instruction->op) {
    case OP_CONTRAST: base = mean_luma(channels_of(from, instruction->ints[1]), area);
    /* fall through */
    case OP_BRIGHTNESS: {
        float factor = instruction->reals[0];
        Size done = DONE_BY(blend_levels, from.at, to.at, size, base, factor);
        EACH_FROM(i, done, size) to.at[i] = blended(base, from.at[i], factor);
        break;
    }
    case OP_INVERT: argument = 0;
    /* fall through */
    case OP_SOLARIZE: EACH(i, size) to.at[i] = solarized(from.at[i], argument); break;
    case OP_SOLARIZE_ADD: EACH(i, size) to.at[i] = lifted(from.at[i], argument); break;
    case OP_POSTERIZE: EACH(i, size) to.at[i] = posterized(from.at[i], argument); break;
    case OP_AUTOCONTRAST:
        for (Size channel = 0; channel < from.channels; channel++)
            stretch(plane_of(from, channel), plane_of(to, channel), area);
        break;
    case OP_EQUALIZE:
        for (Size channel = 0; channel < from.channels; channel++)
            equalize(plane_of(from, channel), plane_of(to, channel), area);
        break;
    case OP_ERASE:
        memcpy(to.at, from.at, size);
        erase(*instruction, to);
        break;
    default: mix_channels(instruction, from, to);
    }
    return true;
}

DEFINE_LOOP(adjust_colors)

INLINE void noise_loop(float *values, Size count, int first_key, int second_key) {
    for (Size i = 0; i < count; i++)
        values[i] = noise_at((unsigned)i, first_key, second_key);
}

static void noise_plain(float *values, Size count, int first_key, int second_key) {
    noise_loop(values, count, first_key, second_key);
}

#if HAVE_AVX2
AVX2 static void noise_avx2(float *values, Size count, int first_key, int second_key) {
    noise_loop(values, count, first_key, second_key);
}
#endif

void make_noise(float *values, Size count, int first_key, int second_key) {
    BEST(noise)(values, count, first_key, second_key);
}

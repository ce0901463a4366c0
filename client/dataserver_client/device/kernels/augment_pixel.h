/* The arithmetic of the augmenting instructions for one pixel, which the C extension and the
 * kernels share. It follows instruction.h. No multiply and add may be fused.
 *
 * Each instruction reads bytes and gives Pillow's pixels, but for the last two. Only OP_AFFINE
 * changes the size. Where an instruction says "bgr", ints[1] is 1 if blue is the first channel.
 *
 * OP_BRIGHTNESS      reals[0]: the factor
 * OP_CONTRAST        reals[0]: the factor; bgr
 * OP_SATURATION      reals[0]: the factor; bgr
 * OP_HUE             ints[0]: what is added to the hue, of which 256 make a circle; bgr
 * OP_GRAY            ints[0]: the result's channels, or 0 to keep their number; bgr
 * OP_SOLARIZE        ints[0]: the least level that is inverted
 * OP_SOLARIZE_ADD    ints[0]: what is added to the levels below 128
 * OP_POSTERIZE       ints[0]: the bits that are kept
 * OP_INVERT, OP_AUTOCONTRAST, OP_EQUALIZE
 * OP_SHARPNESS       reals[0]: the factor
 * OP_BOX_BLUR        reals[0]: the radius of Pillow's GaussianBlur, which is six box filters
 * OP_AFFINE          reals: the matrix from the result to the source; ints[0]: the filter;
 *                    ints[1]: how many bytes of fill lie in ints[2] and on, one for each channel
 * OP_GAUSSIAN_BLUR   ints[0], ints[1]: the kernel's radius across and down; reals[0]: sigma
 * OP_ERASE           ints[0] to ints[3]: left, top, width, height; ints[4]: the mode; ints[5]: how
 *                    many values lie in reals; ints[6], ints[7]: the keys of the noise */
#ifndef DATASERVER_AUGMENT_PIXEL_H
#define DATASERVER_AUGMENT_PIXEL_H

#ifdef __CUDACC__
#define FLOAT_ROOT __fsqrt_rn
#define DOUBLE_ROOT __dsqrt_rn
#define DOUBLE_FLOOR floor
#else
#define FLOAT_ROOT __builtin_sqrtf
#define DOUBLE_ROOT __builtin_sqrt
#define DOUBLE_FLOOR __builtin_floor
#endif

enum { FILTER_NEAREST, FILTER_BILINEAR, FILTER_BICUBIC };
enum { ERASE_VALUES, ERASE_COLOR, ERASE_NOISE };
#define MOST_FILL_BYTES 24
#define WIDEST_BLUR_RADIUS 511
#define BOX_PASSES 3 /* along each axis */

SHARED_FUNCTION int clamped_to(int value, int last) {
    return value < 0 ? 0 : value > last ? last : value;
}

/* Colours */

SHARED_FUNCTION int luma_of(int red, int green, int blue) {
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

/* The level that lies `factor` of the way from `base` to `level`. The factor is at most 2^22. */
SHARED_FUNCTION int blended(int base, int level, float factor) {
    return clamped_to((int)((float)base + factor * (float)(level - base)), 255);
}

SHARED_FUNCTION int mean_level(unsigned long long sum, long long count) {
    return (int)((double)sum / (double)count + 0.5);
}

typedef struct {
    unsigned char red, green, blue;
} Color;

/* Convert to HSV and back as Pillow does, in single precision. Its rounding decides
 * some hues, so the order of the operations matters. A test compares all colours. */
SHARED_FUNCTION Color hue_turned(Color in, int turn) {
    unsigned char red = in.red, green = in.green, blue = in.blue;
    unsigned char high = red > green ? red : green, low = red > green ? green : red;
    unsigned char top = high > blue ? high : blue, bottom = low < blue ? low : blue;
    unsigned char middle = (unsigned char)(red ^ green ^ blue ^ top ^ bottom);
    unsigned char range = (unsigned char)(top - bottom), drop = (unsigned char)(top - middle);
    unsigned char behind = red == top ? blue : green == top ? red : green;
    signed char sector = red == top ? 0 : green == top ? 2 : 4;
    signed char side = behind == bottom ? 1 : -1;
    float spread = (float)(unsigned char)(range ? range : 1), value = (float)top;
    float sixths = (float)(signed char)(sector + side) - (float)side * ((float)drop / spread);
    float circle = (sixths < 0 ? sixths + 6.000003f : sixths) / 6.0f;
    /* This is 255 * circle, rounded down exactly. */
    int whole = (int)(circle * 256.0f);
    int hue = (whole - (circle * 256.0f - (float)whole < circle) + turn) & 255;
    float saturation = (float)(int)((float)range / (value > 1 ? value : 1) * 255.0f);

    /* The top level comes back as it was. The hue says where the middle one lies. */
    unsigned char part = (unsigned char)((unsigned short)(hue * 6) / 255);
    unsigned char along = (unsigned char)(hue * 6 + part);
    float fall = saturation * (float)(unsigned char)(part & 1 ? along : ~along);
    middle = (unsigned char)(int)(value * (65025.0f - fall) * (1.0f / 65025.0f) + 0.5f);
    bottom = (unsigned char)(int)(value * (255.0f - saturation) * (1.0f / 255.0f) + 0.5f);
    Color out;
    out.red = part == 2 || part == 3 ? bottom : part == 1 || part == 4 ? middle : top;
    out.green = part == 4 || part == 5 ? bottom : part == 1 || part == 2 ? top : middle;
    out.blue = part == 3 || part == 4 ? top : part == 2 || part == 5 ? middle : bottom;
    return out;
}

/* Levels */

SHARED_FUNCTION unsigned char solarized(unsigned char level, int threshold) {
    return (threshold < 256) & (level >= (unsigned char)threshold) ? (unsigned char)~level : level;
}

SHARED_FUNCTION unsigned char lifted(unsigned char level, int added) {
    return level < 128 ? (unsigned char)(level + added) : level; /* At most 128 is added. */
}

SHARED_FUNCTION unsigned char posterized(unsigned char level, int bits) {
    return level & (unsigned char)(0xFF00 >> bits);
}

/* Autocontrast, for a channel whose levels run from `low` to `high`. */
SHARED_FUNCTION int stretched(int level, int low, int high) {
    if (high <= low)
        return level;
    double scale = 255.0 / (high - low);
    return clamped_to((int)(level * scale + -low * scale), 255);
}

SHARED_FUNCTION void equalizing_table(const unsigned *counts, unsigned char *table) {
    long long total = 0, last = 0;
    for (int level = 0; level < 256; level++) {
        total += counts[level];
        last = counts[level] ? counts[level] : last;
    }
    long long step = (total - last) / 255, below = step / 2;
    for (int level = 0; level < 256; below += counts[level++])
        table[level] = (unsigned char)(!step ? level : below >= 255 * step ? 255 : below / step);
}

/* Filters */

/* Pillow's SMOOTH, from the sum of nine pixels and the middle one. No result is near a half. */
SHARED_FUNCTION int smoothed(int sum, int middle) {
    return (unsigned short)(sum + 4 * middle + 6) / 13;
}

/* Fills the weights from the middle outwards, and returns how far they reach. Those that could
 * change no level are left out. It calls no exp, whose last bit differs between processors. */
SHARED_FUNCTION int gaussian_weights(int radius, double sigma, float *weights) {
    double variance = sigma * sigma, power = 0.5 / (variance > 1e-9 ? variance : 1e-9);
    double small = (power < 32 ? power : 32) / 4096;
    double ratio = 1 - small * (1 - small * (0.5 - small / 6));
    for (int squarings = 0; squarings < 12; squarings++)
        ratio *= ratio;
    double total = 1, weight = ratio, square = ratio * ratio;
    int reach = 0;
    weights[0] = 1;
    while (reach < radius && weight >= 1e-4) {
        weights[++reach] = (float)weight;
        total += 2 * weight;
        ratio *= square;
        weight *= ratio;
    }
    for (int step = 0; step <= reach; step++)
        weights[step] /= (float)total;
    return reach;
}

/* A blur goes down and then across. Each sum starts with the middle value times its weight. */
#define WEIGHED(sum, before, after, weight) ((sum) + ((before) + (after)) * (weight))

SHARED_FUNCTION unsigned char blurred_level(float sum) { return (unsigned char)(int)(sum + 0.5f); }

/* Where a line that is mirrored at its ends has the pixel for any place. */
SHARED_FUNCTION int reflected(int place, int length) {
    if (place >= 0 && place < length)
        return place;
    int period = length > 1 ? 2 * length - 2 : 1, within = (place < 0 ? -place : place) % period;
    return within < length ? within : period - within;
}

/* Pixels up to `radius` away get the weight `inner`, and the next two `outer`, of 2^24. */
typedef struct {
    int radius;
    unsigned inner, outer;
} BoxFilter;

/* The extended box of Gwosdek et al. (2011), with Pillow's precision. */
SHARED_FUNCTION BoxFilter box_filter(double sigma) {
    float variance = (float)sigma * (float)sigma / BOX_PASSES;
    float length = (float)DOUBLE_ROOT(12.0 * variance + 1.0);
    float whole = (float)(int)((length - 1.0) / 2.0);
    float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    float radius = whole + part / (6 * (variance - (whole + 1) * (whole + 1)));
    BoxFilter box;
    box.radius = (int)radius;
    box.inner = (unsigned)(16777216.0f / (radius * 2 + 1));
    box.outer = (16777216u - (unsigned)(box.radius * 2 + 1) * box.inner) / 2;
    return box;
}

SHARED_FUNCTION unsigned char boxed(BoxFilter box, unsigned inner_sum, unsigned outer_sum) {
    return (unsigned char)((inner_sum * box.inner + outer_sum * box.outer + (1u << 23)) >> 24);
}

/* Affine maps */

SHARED_FUNCTION unsigned char fill_level(const Instruction *affine, int channel) {
    int byte = channel % affine->ints[1];
    return (unsigned char)((unsigned)affine->ints[2 + byte / 4] >> byte % 4 * 8);
}

/* Where a pixel of the result lies along one axis of the source. `line` is a row of the matrix.
 * A filter starts half a pixel before that place, where the source's first middle is 0. */
SHARED_FUNCTION double mapped(const double *line, int x, int y) {
    return line[0] * (x + 0.5) + line[1] * (y + 0.5) + line[2];
}

SHARED_FUNCTION int lies_within(double place, int length) { return place >= 0 && place < length; }

/* The value at t of the way from b to c. They are macros, so that levels stay integers. */
#define CUBIC_BETWEEN(a, b, c, d, t) \
    ((b) + (t) * (((c) - (a)) +      \
                  (t) * ((2 * ((a) - (b)) + (c) - (d)) + (t) * ((b) - (a) - (c) + (d)))))
#define LINEAR_BETWEEN(b, c, t) ((b) + ((c) - (b)) * (t))

/* A filter goes across four levels, of which the bilinear one reads the middle two. */
SHARED_FUNCTION double filtered_levels(int filter, int a, int b, int c, int d, double t) {
    return filter == FILTER_BICUBIC ? CUBIC_BETWEEN(a, b, c, d, t) : LINEAR_BETWEEN(b, c, t);
}

/* Then it goes down four of those results. */
SHARED_FUNCTION double filtered_lines(int filter, double a, double b, double c, double d,
                                      double t) {
    return filter == FILTER_BICUBIC ? CUBIC_BETWEEN(a, b, c, d, t) : LINEAR_BETWEEN(b, c, t);
}

SHARED_FUNCTION unsigned char filtered_level(double value) {
    return (unsigned char)clamped_to((int)value, 255);
}

SHARED_FUNCTION int is_whole(double value) {
    return value > -1e9 && value < 1e9 && value == (int)value;
}

/* A shift by whole pixels gives the same with any filter. */
SHARED_FUNCTION int is_whole_shift(const Instruction *affine) {
    const double *matrix = affine->reals;
    return matrix[0] == 1 && matrix[1] == 0 && matrix[3] == 0 && matrix[4] == 1 &&
           is_whole(matrix[2]) && is_whole(matrix[5]);
}

/* Pillow finds nearest pixels in fixed point if the map rotates or shears, and stays within 32768
 * pixels. Otherwise it keeps running sums, which start at `first_sum` and grow by the matrix's
 * entries. */
SHARED_FUNCTION int is_fixed_point(const Instruction *affine) {
    const double *matrix = affine->reals;
    int near = matrix[1] != 0 || matrix[3] != 0;
    for (int corner = 0; corner < 8; corner++) {
        const double *line = matrix + corner / 4 * 3;
        double x = corner & 1 ? affine->width : 0, y = corner & 2 ? affine->height : 0;
        double place = x * line[0] + y * line[1] + line[2];
        near &= place > -32768 && place < 32768;
    }
    return near;
}

SHARED_FUNCTION double first_sum(const double *line) {
    return line[2] + line[1] * 0.5 + line[0] * 0.5;
}

typedef struct {
    unsigned across, down, first;
} FixedLine;

SHARED_FUNCTION unsigned in_fixed_point(double value) {
    double scaled = value * 65536.0 + 0.5;
    long long whole = (long long)scaled;
    return (unsigned)(whole - (scaled < (double)whole));
}

SHARED_FUNCTION FixedLine fixed_line(const double *line) {
    FixedLine fixed;
    fixed.across = in_fixed_point(line[0]);
    fixed.down = in_fixed_point(line[1]);
    fixed.first = in_fixed_point(line[2] + line[0] * 0.5 + line[1] * 0.5);
    return fixed;
}

SHARED_FUNCTION int fixed_pixel(FixedLine line, int x, int y) {
    return (int)(line.first + line.across * (unsigned)x + line.down * (unsigned)y) >> 16;
}

/* Noise */

SHARED_FUNCTION unsigned mixed_bits(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits ^ bits >> 16;
}

/* The top bit is the sign, and the low 24 are the tail's probability. Its quantile is formula
 * 26.2.23 of Abramowitz and Stegun, which is within 0.0005, with a series for the logarithm. */
SHARED_FUNCTION float normal_of(unsigned bits) {
    union {
        float value;
        int bits;
    } tail;
    tail.value = (float)(int)((bits & 0xFFFFFF) | 1);
    int halvings = 151 - (tail.bits >> 23);
    tail.bits = (tail.bits & 0x7FFFFF) | 126 << 23;
    float ratio = (1 - tail.value) / (1 + tail.value), square = ratio * ratio;
    float series = ratio * (4 + square * (1.3333333f + square * (0.8f + square * 0.62f)));
    float root = FLOAT_ROOT((float)halvings * 1.3862944f + series);
    float above = 2.515517f + root * (0.802853f + root * 0.010328f);
    float below = 1 + root * (1.432788f + root * (0.189269f + root * 0.001308f));
    float value = root - above / below;
    return bits >> 31 ? -value : value;
}

SHARED_FUNCTION float noise_at(unsigned place, int first_key, int second_key) {
    return normal_of(mixed_bits(mixed_bits(place + (unsigned)first_key) ^ (unsigned)second_key));
}

/* What a channel gets at (x, y) within the rectangle. */
SHARED_FUNCTION float erased_value(const Instruction *erase, int channel, int x, int y) {
    const int *ints = erase->ints;
    unsigned place = (unsigned)channel;
    if (ints[4] == ERASE_VALUES)
        return (float)erase->reals[ints[5] > 1 ? channel : 0];
    if (ints[4] == ERASE_NOISE)
        place = (place * (unsigned)ints[3] + (unsigned)y) * (unsigned)ints[2] + (unsigned)x;
    return noise_at(place, ints[6], ints[7]);
}

/* Negative noise wraps round, as it does in torch. */
SHARED_FUNCTION unsigned char erased_level(float value) { return (unsigned char)(int)value; }

#endif

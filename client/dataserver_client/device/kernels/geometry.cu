// The instructions that crop, pad, flip and resize. Resizing is Pillow's, one axis at a time.
//
// The order of the floating-point operations decides the weights' last bits, so the module must be
// compiled without fused multiply-add.

enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_SYMMETRIC };
enum { WEIGHT_BITS = 22 };

// The position that padding repeats, as numpy.pad has it, or -1 for the constant.
DEVICE int padded_position(int position, int length, int mode) {
    if ((u32)position < (u32)length) return position;
    if (mode == PAD_CONSTANT) return -1;
    if (mode == PAD_EDGE) return clamped(position, 0, length - 1);
    const int repeat = mode == PAD_SYMMETRIC, period = max(2 * (length - 1 + repeat), 1);
    position = (position % period + period) % period;
    return position < length ? position : period - repeat - position;
}

DEVICE void set_pixel(u32 &pixel, const double *values) {
    pixel = 0;
    for (int c = 0; c < 4; c++) pixel |= (u32)values[c] << 8 * c;
}

DEVICE void set_pixel(FloatPixel &pixel, const double *values) {
    for (int c = 0; c < 4; c++) pixel.values[c] = (float)values[c];
}

// CUT: the reals are the constant with which to pad.
struct CutArguments {
    int left, top, flips_x, flips_y, mode;
};

template <class Pixel>
DEVICE void cut(const Context &context, const Picture &source, const Picture &target) {
    const CutArguments arguments = *(const CutArguments *)context.instruction.ints;
    Pixel fill;
    set_pixel(fill, context.instruction.reals);
    EACH_PIXEL(x, y, target.width, target.height) {
        int u = arguments.left + (arguments.flips_x ? target.width - 1 - x : x);
        int v = arguments.top + (arguments.flips_y ? target.height - 1 - y : y);
        u = padded_position(u, source.width, arguments.mode);
        v = padded_position(v, source.height, arguments.mode);
        Pixel pixel = fill;
        if (u >= 0 && v >= 0) pixel = ((const Pixel *)source.at)[v * source.width + u];
        ((Pixel *)target.at)[y * target.width + x] = pixel;
    }
}

// RESAMPLE_ACROSS and RESAMPLE_DOWN: from (left, top) on, `length` pixels of each line become
// `new_length`. The result holds those from `origin` on, and is reversed if `flips`.
struct ResampleArguments {
    int left, top, length, new_length, origin, flips, filter;
};

DEVICE double filter_at(double distance, int filter) {
    const double d = fabs(distance);
    if (filter == FILTER_BILINEAR) return d < 1 ? 1 - d : 0;
    if (d < 1) return (1.5 * d - 2.5) * d * d + 1;
    return d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
}

DEVICE void set_weight(double &weight, double share) { weight = share; }

DEVICE void set_weight(int &weight, double share) {
    weight = (int)(share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5));
}

struct alignas(8) InputRange {
    int first, count;
};

// Output i has `ranges[i]`, and its weight k is `weights[k * outputs + i]`.
template <class Weight>
DEVICE void weigh(const ResampleArguments &arguments, int outputs, InputRange *ranges,
                  Weight *weights) {
    const int filter = arguments.filter;
    const double scale = (double)arguments.length / arguments.new_length;
    const double stretch = scale < 1 ? 1 : scale, shrink = 1 / stretch;
    const double support = filter == FILTER_BICUBIC ? 2 * stretch : stretch;
    EACH_ITEM(i, outputs) {
        const double centre = (arguments.origin + i + 0.5) * scale;
        const int first = max((int)(centre - support + 0.5), 0);
        const int count = min((int)(centre + support + 0.5), arguments.length) - first;
        double total = 0;
        for (int k = 0; k < count; k++)
            total += filter_at((first + k - centre + 0.5) * shrink, filter);
        for (int k = 0; k < count; k++)
            set_weight(weights[k * outputs + i],
                       filter_at((first + k - centre + 0.5) * shrink, filter) / total);
        ranges[i] = {first, count};
    }
}

// Pillow finds the nearest pixel by a running sum, and a product would round differently.
DEVICE void find_nearest(const ResampleArguments &arguments, int outputs, InputRange *ranges) {
    if (arguments.length == arguments.new_length) {
        EACH_ITEM(i, outputs) ranges[i] = {arguments.origin + i, 1};
    } else if (THREAD == 0) {
        const double scale = (double)arguments.length / arguments.new_length;
        double position = scale / 2;
        for (int i = -arguments.origin; i < outputs; i++, position += scale)
            if (i >= 0) ranges[i] = {min((int)position, arguments.length - 1), 1};
    }
}

DEVICE u32 blend(const u32 *pixels, int step, const int *weights, int outputs, int count) {
    int sums[4] = {};
    for (int k = 0; k < count; k++) {
        const u32 pixel = pixels[k * step];
        const int weight = weights[k * outputs];
#pragma unroll
        for (int c = 0; c < 4; c++) sums[c] += channel_of(pixel, c) * weight;
    }
    u32 result = 0;
#pragma unroll
    for (int c = 0; c < 4; c++)
        result |= (u32)clamped((sums[c] + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS, 0, 255) << 8 * c;
    return result;
}

DEVICE FloatPixel blend(const FloatPixel *pixels, int step, const double *weights, int outputs,
                        int count) {
    double sums[4] = {};
    for (int k = 0; k < count; k++) {
        const FloatPixel pixel = pixels[k * step];
#pragma unroll
        for (int c = 0; c < 4; c++) sums[c] += pixel.values[c] * weights[k * outputs];
    }
    FloatPixel result;
    set_pixel(result, sums);
    return result;
}

template <class Pixel, class Weight>
DEVICE void resample(const Context &context, const Picture &source, const Picture &target) {
    const ResampleArguments arguments = *(const ResampleArguments *)context.instruction.ints;
    const bool across = context.instruction.op == OP_RESAMPLE_ACROSS;
    const bool picks = arguments.filter == FILTER_NEAREST || arguments.length == arguments.new_length;
    const int outputs = across ? target.width : target.height, step = across ? 1 : source.width;
    InputRange *ranges = (InputRange *)context.scratch;
    Weight *weights = (Weight *)(ranges + outputs);
    if (picks)
        find_nearest(arguments, outputs, ranges);
    else
        weigh(arguments, outputs, ranges, weights);
    __syncthreads();
    const Pixel *corner = (const Pixel *)source.at + arguments.top * source.width + arguments.left;
    EACH_PIXEL(x, y, target.width, target.height) {
        const int along = across ? x : y, i = arguments.flips ? outputs - 1 - along : along;
        const InputRange range = ranges[i];
        const Pixel *first = corner + (across ? y * source.width : x) + range.first * step;
        ((Pixel *)target.at)[y * target.width + x] =
            picks ? *first : blend(first, step, weights + i, outputs, range.count);
    }
}

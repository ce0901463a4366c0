// The instructions that mix neighbouring pixels: sharpness and the two blurs.
// augment_pixel.h has their arguments and arithmetic.

// The pixels on the border stay as they are.
DEVICE void sharpen(const Context &context, const Picture &source, const Picture &target) {
    const u32 *pixels = (const u32 *)source.at;
    const int width = source.width, height = source.height;
    const float factor = (float)context.instruction.reals[0];
    change_levels(source, target, [=](int i, int c, int level) {
        const int x = i % width, y = i / width;
        if (x == 0 || y == 0 || x == width - 1 || y == height - 1) return level;
        int sum = 0;
        for (int line = i - width; line <= i + width; line += width)
            for (int k = -1; k <= 1; k++) sum += channel_of(pixels[line + k], c);
        return blended(smoothed(sum, level), level, factor);
    });
}

// Blurs one place of a line whose pixels are `step` apart.
template <class Pixel>
DEVICE FloatPixel weigh_line(const Pixel *line, int step, int place, int length,
                             const float *weights, int reach) {
    FloatPixel sums;
    const Pixel middle = line[place * step];
#pragma unroll
    for (int c = 0; c < 4; c++) sums.values[c] = (float)channel_of(middle, c) * weights[0];
    for (int k = 1; k <= reach; k++) {
        const Pixel before = line[reflected(place - k, length) * step];
        const Pixel after = line[reflected(place + k, length) * step];
#pragma unroll
        for (int c = 0; c < 4; c++)
            sums.values[c] = WEIGHED(sums.values[c], (float)channel_of(before, c),
                                     (float)channel_of(after, c), weights[k]);
    }
    return sums;
}

DEVICE void set_blurred(FloatPixel &pixel, const FloatPixel &sums) { pixel = sums; }

DEVICE void set_blurred(u32 &pixel, const FloatPixel &sums) {
    u32 levels = 0;
#pragma unroll
    for (int c = 0; c < 4; c++) levels |= (u32)blurred_level(sums.values[c]) << 8 * c;
    pixel = levels;
}

// Its scratch memory holds a picture of floats.
template <class Pixel>
DEVICE void blur(const Context &context, const Picture &source, const Picture &target) {
    const int width = source.width, height = source.height, room = WIDEST_BLUR_RADIUS + 1;
    float *weights = (float *)context.shared;
    int *reaches = (int *)context.shared + 2 * room;
    EACH_ITEM(axis, 2)
        reaches[axis] = gaussian_weights(context.instruction.ints[axis],
                                         context.instruction.reals[0], weights + axis * room);
    __syncthreads();
    FloatPixel *halfway = (FloatPixel *)context.scratch;
    EACH_PIXEL(x, y, width, height)
        halfway[y * width + x] =
            weigh_line((const Pixel *)source.at + x, width, y, height, weights + room, reaches[1]);
    __syncthreads();
    EACH_PIXEL(x, y, width, height)
        set_blurred(((Pixel *)target.at)[y * width + x],
                    weigh_line(halfway + y * width, 1, x, width, weights, reaches[0]));
}

// Its scratch memory holds a picture of levels.
DEVICE void blur_by_boxes(const Context &context, const Picture &source, const Picture &target) {
    const BoxFilter box = box_filter(context.instruction.reals[0]);
    const int width = source.width;
    Picture from = source, to = target;
    for (int pass = 0; pass < 2 * BOX_PASSES; pass++, from = to) {
        const bool across = pass < BOX_PASSES;
        const int step = across ? 1 : width, last = (across ? width : source.height) - 1;
        const u32 *pixels = (const u32 *)from.at;
        to.at = pass % 2 ? target.at : context.scratch;
        change_levels(from, to, [=](int i, int c, int) {
            const int place = across ? i % width : i / width;
            const auto level = [=](int k) {
                return channel_of(pixels[i + (clamped_to(place + k, last) - place) * step], c);
            };
            u32 sum = 0;
            for (int k = -box.radius; k <= box.radius; k++) sum += level(k);
            return boxed(box, sum, level(-box.radius - 1) + level(box.radius + 1));
        });
        __syncthreads();
    }
}

// AFFINE, for levels. augment_pixel.h has its arguments and arithmetic.

DEVICE u32 pixel_or_fill(const Picture &source, int column, int row, u32 fill) {
    const bool inside = (u32)column < (u32)source.width && (u32)row < (u32)source.height;
    return inside ? ((const u32 *)source.at)[row * source.width + column] : fill;
}

DEVICE void map_nearest(const Instruction &affine, const Picture &source, u32 *results, u32 fill) {
    const double *matrix = affine.reals;
    const int width = affine.width, height = affine.height;
    if (is_whole_shift(&affine)) {
        EACH_PIXEL(x, y, width, height)
            results[y * width + x] =
                pixel_or_fill(source, x + (int)matrix[2], y + (int)matrix[5], fill);
    } else if (is_fixed_point(&affine)) {
        const FixedLine across = fixed_line(matrix), down = fixed_line(matrix + 3);
        EACH_PIXEL(x, y, width, height)
            results[y * width + x] =
                pixel_or_fill(source, fixed_pixel(across, x, y), fixed_pixel(down, x, y), fill);
    } else {  // Running sums cannot be shared out, so one thread makes a whole line.
        double left = first_sum(matrix), top = first_sum(matrix + 3);
        int summed = 0;
        EACH_ITEM(y, height) {
            for (; summed < y; summed++) left += matrix[1], top += matrix[4];
            double u = left, v = top;
            for (int x = 0; x < width; x++, u += matrix[0], v += matrix[3]) {
                const bool inside = lies_within(u, source.width) && lies_within(v, source.height);
                results[y * width + x] =
                    inside ? pixel_or_fill(source, (int)u, (int)v, fill) : fill;
            }
        }
    }
}

// (left, top) is a place within the source, less half a pixel.
template <int FILTER>
DEVICE u32 filtered_pixel(const Picture &source, double left, double top) {
    const double column = DOUBLE_FLOOR(left), row = DOUBLE_FLOOR(top);
    u32 pixels[4][4], result = 0;
#pragma unroll
    for (int k = 0; k < 16; k++) {
        const int x = clamped_to((int)column - 1 + k % 4, source.width - 1);
        const int y = clamped_to((int)row - 1 + k / 4, source.height - 1);
        pixels[k / 4][k % 4] = ((const u32 *)source.at)[y * source.width + x];
    }
    for (int c = 0; c < source.channels; c++) {
        double sums[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            sums[k] = filtered_levels(FILTER, channel_of(pixels[k][0], c),
                                      channel_of(pixels[k][1], c), channel_of(pixels[k][2], c),
                                      channel_of(pixels[k][3], c), left - column);
        const double value = filtered_lines(FILTER, sums[0], sums[1], sums[2], sums[3], top - row);
        result |= (u32)filtered_level(value) << 8 * c;
    }
    return result;
}

DEVICE void map_affine(const Context &context, const Picture &source, const Picture &target) {
    const Instruction &affine = context.instruction;
    u32 *results = (u32 *)target.at, fill = 0;
    for (int c = 0; c < 4; c++) fill |= (u32)fill_level(&affine, c) << 8 * c;
    if (affine.ints[0] == FILTER_NEAREST || is_whole_shift(&affine))
        return map_nearest(affine, source, results, fill);
    EACH_PIXEL(x, y, target.width, target.height) {
        const double u = mapped(affine.reals, x, y), v = mapped(affine.reals + 3, x, y);
        u32 pixel = fill;
        if (lies_within(u, source.width) && lies_within(v, source.height))
            pixel = affine.ints[0] == FILTER_BICUBIC
                        ? filtered_pixel<FILTER_BICUBIC>(source, u - 0.5, v - 0.5)
                        : filtered_pixel<FILTER_BILINEAR>(source, u - 0.5, v - 0.5);
        results[y * target.width + x] = pixel;
    }
}

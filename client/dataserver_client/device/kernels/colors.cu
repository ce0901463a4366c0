// The instructions whose pixels depend on no neighbours: colours, levels and erasing.
// augment_pixel.h has their arguments and arithmetic.

// Sets each level to `change(pixel's number, channel, level)`.
template <class Change>
DEVICE void change_levels(const Picture &source, const Picture &target, Change change) {
    EACH_ITEM(i, source.width * source.height) {
        const u32 pixel = ((const u32 *)source.at)[i];
        u32 result = 0;
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (c < source.channels) result |= (u32)change(i, c, channel_of(pixel, c)) << 8 * c;
        ((u32 *)target.at)[i] = result;
    }
}

// The one level of a grey image is all three.
DEVICE Color color_at(const Context &context, const Picture &source, int i) {
    const u32 pixel = ((const u32 *)source.at)[i];
    const int last = source.channels - 1, red = context.instruction.ints[1] ? last : 0;
    return {(u8)channel_of(pixel, red), (u8)channel_of(pixel, last / 2),
            (u8)channel_of(pixel, last - red)};
}

DEVICE int luma_at(const Context &context, const Picture &source, int i) {
    const Color color = color_at(context, source, i);
    return luma_of(color.red, color.green, color.blue);
}

DEVICE int mean_luma(const Context &context, const Picture &source) {
    u32 sum = 0;  // A workspace holds too few pixels for one thread's share to overflow.
    EACH_ITEM(i, source.width * source.height) sum += luma_at(context, source, i);
    context.shared[THREAD] = sum;
    __syncthreads();
    u64 total = 0;
    for (int thread = 0; thread < THREADS; thread++) total += context.shared[thread];
    return mean_level(total, source.width * source.height);
}

DEVICE void mix_channels(const Context &context, const Picture &source, Picture &target) {
    const Instruction &instruction = context.instruction;
    const float factor = (float)instruction.reals[0];
    if (instruction.op == OP_GRAY && instruction.ints[0]) target.channels = instruction.ints[0];
    EACH_ITEM(i, source.width * source.height) {
        Color color = color_at(context, source, i);
        const u8 luma = (u8)luma_of(color.red, color.green, color.blue);
        if (instruction.op == OP_HUE)
            color = hue_turned(color, instruction.ints[0]);
        else if (instruction.op == OP_GRAY)
            color = {luma, luma, luma};
        else
            color = {(u8)blended(luma, color.red, factor), (u8)blended(luma, color.green, factor),
                     (u8)blended(luma, color.blue, factor)};
        const int red = instruction.ints[1] ? 16 : 0;
        ((u32 *)target.at)[i] = color.red << red | color.green << 8 | color.blue << (16 - red);
    }
}

DEVICE void stretching_table(const u32 *counts, u8 *table) {
    int low = 0, high = 255;
    while (!counts[low]) low++;
    while (!counts[high]) high--;
    for (int level = 0; level < 256; level++) table[level] = (u8)stretched(level, low, high);
}

// AUTOCONTRAST and EQUALIZE make a table for each channel from its histogram.
DEVICE void spread_levels(const Context &context, const Picture &source, const Picture &target) {
    u32 *counts = context.shared;
    u8 *tables = (u8 *)(counts + 4 * 256);
    EACH_ITEM(i, 4 * 256) counts[i] = 0;
    __syncthreads();
    EACH_ITEM(i, source.width * source.height) {
        const u32 pixel = ((const u32 *)source.at)[i];
        for (int c = 0; c < source.channels; c++)
            atomicAdd(counts + 256 * c + channel_of(pixel, c), 1u);
    }
    __syncthreads();
    EACH_ITEM(c, source.channels) {
        if (context.instruction.op == OP_EQUALIZE)
            equalizing_table(counts + 256 * c, tables + 256 * c);
        else
            stretching_table(counts + 256 * c, tables + 256 * c);
    }
    __syncthreads();
    change_levels(source, target, [=](int, int c, int level) { return tables[256 * c + level]; });
}

// The instructions that change every level in one way.
DEVICE void map_levels(const Context &context, const Picture &source, const Picture &target) {
    const int op = context.instruction.op, argument = context.instruction.ints[0];
    const int base = op == OP_CONTRAST ? mean_luma(context, source) : 0;
    const float factor = (float)context.instruction.reals[0];
    change_levels(source, target, [=](int, int, int level) -> int {
        if (op == OP_POSTERIZE) return posterized((u8)level, argument);
        if (op == OP_SOLARIZE_ADD) return lifted((u8)level, argument);
        if (op == OP_SOLARIZE || op == OP_INVERT)
            return solarized((u8)level, op == OP_INVERT ? 0 : argument);
        return blended(base, level, factor);
    });
}

DEVICE void erase(const Context &context, const Picture &source, Picture &target) {
    const Instruction *instruction = &context.instruction;
    const int *box = instruction->ints, width = source.width;
    const auto value = [=](int i, int c, float kept) {
        const int x = i % width - box[0], y = i / width - box[1];
        const bool inside = (u32)x < (u32)box[2] && (u32)y < (u32)box[3];
        return inside ? erased_value(instruction, c, x, y) : kept;
    };
    if (source.is_float)
        change_values<FloatPixel>(source, target, value);
    else
        change_levels(source, target, [=](int i, int c, int level) {
            return erased_level(value(i, c, (float)level));
        });
}

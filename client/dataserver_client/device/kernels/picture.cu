// An image in a row's workspace, and the instructions that change its values or write it out.

// Every pixel has room for four channels: four bytes in a word, or four floats.
struct alignas(16) FloatPixel {
    float values[4];
};

DEVICE int channel_of(u32 pixel, int channel) { return pixel >> 8 * channel & 255; }
DEVICE float channel_of(const FloatPixel &pixel, int channel) { return pixel.values[channel]; }

struct Picture {
    u8 *at;
    int width, height, channels;
    bool is_float;
};

// What a kernel's function may use besides its source and target.
struct Context {
    const Instruction &instruction;
    const u8 *constant;
    u8 *scratch;  // as much as the worker asked for
    u32 *shared;  // SHARED_WORDS of them
};

enum { SHARED_WORDS = 5 * 256 };

// Rounds to nearest, with ties to even, as NumPy and torch do.
DEVICE u32 half_bits(float value) {
    const u32 bits = __float_as_uint(value), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size >= 0x477FF000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
    // Adding a half leaves a small value's multiples of 2^-24 in the lowest bits.
    if (size < 0x38800000) return sign | (__float_as_uint(__uint_as_float(size) + 0.5f) & 0x7FF);
    return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
}

DEVICE float from_half_bits(u32 bits) {
    const u32 size = bits & 0x7FFF, exponent = size >= 0x7C00 ? 0x70000000 : 0x38000000;
    const float value = size < 0x400 ? size / 16777216.f : __uint_as_float((size << 13) + exponent);
    return __uint_as_float(__float_as_uint(value) | bits >> 15 << 31);
}

DEVICE u32 bfloat_bits(float value) {
    const u32 bits = __float_as_uint(value);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Sets each value to `change(pixel's number, channel, value)`, which is a float.
template <class Pixel, class Change>
DEVICE void change_values(const Picture &source, Picture &target, Change change) {
    target.is_float = true;
    EACH_ITEM(i, source.width * source.height) {
        const Pixel pixel = ((const Pixel *)source.at)[i];
        FloatPixel result = {};
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (c < source.channels) result.values[c] = change(i, c, channel_of(pixel, c));
        ((FloatPixel *)target.at)[i] = result;
    }
}

// LOOK_UP: the constant holds 256 floats for each channel.
DEVICE void look_up_floats(const Context &context, const Picture &source, Picture &target) {
    const float *table = (const float *)context.constant;
    change_values<u32>(source, target, [=](int, int c, int level) { return table[256 * c + level]; });
}

// SUBTRACT_DIVIDE: the constant holds a mean and a deviation for each channel.
DEVICE void subtract_divide(const Context &context, const Picture &source, Picture &target) {
    const float *pairs = (const float *)context.constant;
    change_values<FloatPixel>(source, target, [=](int, int c, float value) {
        return (value - pairs[2 * c]) / pairs[2 * c + 1];
    });
}

// SUBTRACT_SCALE: the constant holds the means, ints[0] floats apart from one pixel to the next.
// reals[0] is the scale.
DEVICE void subtract_scale(const Context &context, const Picture &source, Picture &target) {
    const float *means = (const float *)context.constant, scale = context.instruction.reals[0];
    const int stride = context.instruction.ints[0];
    change_values<u32>(source, target, [=](int i, int c, int level) {
        return (level - means[i * stride + c]) * scale;
    });
}

DEVICE void round_to_half(const Picture &source, Picture &target) {
    change_values<FloatPixel>(source, target, [](int, int, float value) {
        return from_half_bits(half_bits(value));
    });
}

// STORE and COPY_OUT have these ints.
struct StoreArguments {
    int output, channels_first, channels, item_bytes, conversion;
};

enum { STORE_AS_IS, STORE_FROM_TABLE, STORE_HALF, STORE_BFLOAT };

// Writes `value(pixel's number, channel)` to each item of an image in the caller's layout.
template <class Item, class Value>
DEVICE void store_items(const Instruction &instruction, const Output &output, u8 *outputs,
                        Value value) {
    const StoreArguments arguments = *(const StoreArguments *)instruction.ints;
    const int width = instruction.width, height = instruction.height;
    const i64 pitch = output.width, step = arguments.channels_first ? 1 : arguments.channels;
    const i64 plane = arguments.channels_first ? pitch * output.height : 1;
    Item *items = (Item *)(outputs + output.offset);
    EACH_PIXEL(x, y, width, height)
        for (int c = 0; c < arguments.channels; c++)
            items[(y * pitch + x) * step + c * plane] = (Item)value(y * width + x, c);
}

// COPY_OUT: the constant is a finished image, with its channels last.
template <class Item>
DEVICE void copy_out(const Context &context, const Output &output, u8 *outputs) {
    const Item *items = (const Item *)context.constant;
    const int channels = ((const StoreArguments *)context.instruction.ints)->channels;
    store_items<Item>(context.instruction, output, outputs,
                      [=](int i, int c) { return items[i * channels + c]; });
}

// STORE: for STORE_FROM_TABLE, the constant holds the 256 results of each channel.
template <class Item>
DEVICE void store(const Context &context, const Picture &source, const Output &output, u8 *outputs) {
    const Instruction &instruction = context.instruction;
    const int conversion = ((const StoreArguments *)instruction.ints)->conversion;
    const u8 *levels = source.at;
    const float *floats = (const float *)source.at;
    if (conversion == STORE_FROM_TABLE) {
        u32 *table = context.shared;
        EACH_ITEM(i, 256 * source.channels) table[i] = ((const Item *)context.constant)[i];
        __syncthreads();
        store_items<Item>(instruction, output, outputs,
                          [=](int i, int c) { return table[256 * c + levels[4 * i + c]]; });
        return;
    }
    store_items<Item>(instruction, output, outputs, [=](int i, int c) -> u32 {
        if (sizeof(Item) == 1) return levels[4 * i + c];
        if (sizeof(Item) == 4) return __float_as_uint(floats[4 * i + c]);
        return conversion == STORE_HALF ? half_bits(floats[4 * i + c]) : bfloat_bits(floats[4 * i + c]);
    });
}

// The kernels that work in place on a whole batch of finished images: padding and mixing.

enum { FINISHING_THREADS = 256 };
enum { ITEM_BYTE, ITEM_FLOAT, ITEM_HALF, ITEM_BFLOAT };  // as in the protocol's DTYPES

struct Canvas {
    i64 rows, height, width, channels, channels_first;
};

template <class Item>
DEVICE void fill_lines(Item *images, const i64 *sizes, const Item *fill, const Canvas &canvas) {
    const i64 height = canvas.height, width = canvas.width, channels = canvas.channels;
    const i64 step = canvas.channels_first ? 1 : channels;
    const i64 plane = canvas.channels_first ? height * width : 1;
    for (i64 line = blockIdx.x; line < canvas.rows * height; line += gridDim.x) {
        const i64 row = line / height, y = line % height;
        const i64 first = y < sizes[2 * row] ? sizes[2 * row + 1] : 0;
        Item *items = images + row * height * width * channels + y * width * step;
        for (i64 x = first + THREAD; x < width; x += THREADS)
            for (int c = 0; c < channels; c++) items[x * step + c * plane] = fill[c];
    }
}

// `sizes` holds each image's height and width, and `fill` one item for each channel.
KERNEL(FINISHING_THREADS, 2)
fill_margins(u8 *images, i64 type, const i64 *sizes, const u8 *fill, i64 rows, i64 height,
             i64 width, i64 channels, i64 channels_first) {
    const Canvas canvas = {rows, height, width, channels, channels_first};
    if (type == ITEM_BYTE) fill_lines(images, sizes, fill, canvas);
    else if (type == ITEM_FLOAT) fill_lines((u32 *)images, sizes, (const u32 *)fill, canvas);
    else fill_lines((u16 *)images, sizes, (const u16 *)fill, canvas);
}

DEVICE float value_of(u32 bits, int type) {
    if (type == ITEM_HALF) return from_half_bits(bits);
    return __uint_as_float(type == ITEM_BFLOAT ? bits << 16 : bits);
}

DEVICE u32 bits_of(float value, int type) {
    if (type == ITEM_HALF) return half_bits(value);
    return type == ITEM_BFLOAT ? bfloat_bits(value) : __float_as_uint(value);
}

// CuPy always compiles with -ftz=true, which takes floats under 1e-38 for zero. MixUp with a small
// alpha draws such weights, so these two name the instructions that keep them.
DEVICE float product_of(float a, float b) {
#ifdef __CUDACC__
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a * b;
#endif
}

DEVICE float sum_of(float a, float b) {
#ifdef __CUDACC__
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a + b;
#endif
}

// Each product and their sum is rounded to the items' type, as on the CPU.
DEVICE u32 blended(u32 own, u32 other, float own_weight, float other_weight, int type) {
    const u32 first = bits_of(product_of(value_of(other, type), other_weight), type);
    const u32 second = bits_of(product_of(value_of(own, type), own_weight), type);
    return bits_of(sum_of(value_of(first, type), value_of(second, type)), type);
}

// An image is `planes` planes of `height` lines of `pitch` items. The box counts items too.
struct Mixing {
    i64 type, rows, planes, height, pitch, left, top, box_width, box_height, blends;
    float own_weight, other_weight;
};

// One thread takes an item of the box through all the rows, so none can change it in between.
template <class Item>
DEVICE void mix_items(Item *images, const Mixing &mix) {
    const i64 row_items = mix.planes * mix.height * mix.pitch, stride = (i64)gridDim.x * THREADS;
    const i64 count = mix.planes * mix.box_height * mix.box_width;
    for (i64 i = (i64)blockIdx.x * THREADS + THREAD; i < count; i += stride) {
        const i64 line = i / mix.box_width;
        const i64 y = line / mix.box_height * mix.height + mix.top + line % mix.box_height;
        const i64 first = y * mix.pitch + mix.left + i % mix.box_width;
        u32 before = images[first + (mix.rows - 1) * row_items];
        for (i64 row = 0; row < mix.rows; row++) {
            Item &item = images[first + row * row_items];
            const u32 own = item;
            item = mix.blends ? blended(own, before, mix.own_weight, mix.other_weight, mix.type)
                              : before;
            before = own;
        }
    }
}

KERNEL(FINISHING_THREADS, 2)
mix_rows(u8 *images, i64 type, i64 rows, i64 planes, i64 height, i64 pitch, i64 left, i64 top,
         i64 box_width, i64 box_height, i64 blends, u64 own_bits, u64 other_bits) {
    const Mixing mix = {type, rows, planes, height, pitch, left, top, box_width, box_height, blends,
                        __uint_as_float(own_bits), __uint_as_float(other_bits)};
    if (type == ITEM_BYTE) mix_items(images, mix);
    else if (type == ITEM_FLOAT) mix_items((u32 *)images, mix);
    else mix_items((u16 *)images, mix);
}

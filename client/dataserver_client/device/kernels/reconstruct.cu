// Turns coefficients into pixels, in the integer arithmetic of libjpeg-turbo's default settings.
//
// A pixel is one word, with its first channel in the lowest byte.

enum {
    RECONSTRUCT_THREADS = 256,
    // Beyond these, libjpeg-turbo's vector code and its plain code give different pixels, because
    // sums of 16 bits wrap around. No encoder writes such values, so the CPU gets those files.
    COEFFICIENT_LIMIT = 1 << 13,
    HALFWAY_LIMIT = 1 << 14,
    SAMPLE_LIMIT = 1 << 9,
};

// The inverse DCT of Loeffler, Ligtenberg and Moschytz on 8 values, with 13-bit constants.
template <int STRIDE, int SHIFT>
DEVICE void inverse_dct(int *v) {
    const int shared = 4433 * (v[2 * STRIDE] + v[6 * STRIDE]);
    const int outer = shared + 6270 * v[2 * STRIDE], inner = shared - 15137 * v[6 * STRIDE];
    const int plus = 8192 * (v[0] + v[4 * STRIDE]) + (1 << (SHIFT - 1));
    const int minus = 8192 * (v[0] - v[4 * STRIDE]) + (1 << (SHIFT - 1));
    const int even[4] = {plus + outer, minus + inner, minus - inner, plus - outer};

    const int v1 = v[STRIDE], v3 = v[3 * STRIDE], v5 = v[5 * STRIDE], v7 = v[7 * STRIDE];
    const int all = 9633 * (v1 + v3 + v5 + v7);
    const int v17 = -7373 * (v1 + v7), v35 = -20995 * (v3 + v5);
    const int v37 = all - 16069 * (v3 + v7), v15 = all - 3196 * (v1 + v5);
    const int odd[4] = {12299 * v1 + v17 + v15, 25172 * v3 + v35 + v37, 16819 * v5 + v35 + v15,
                        2446 * v7 + v17 + v37};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        v[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
        v[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
    }
}

// Whether all lie from -LIMIT to just under LIMIT, which is a power of two.
template <int LIMIT>
DEVICE bool all_within(const int *values) {
    u32 merged = 0;
#pragma unroll
    for (int i = 0; i < 64; i++) merged |= (u32)values[i] + LIMIT;
    return merged < 2 * LIMIT;
}

// False if a value is out of range. Stopping there also keeps every sum within 32 bits.
DEVICE bool reconstruct_block(const EightCoefficients *rows, const u16 *quantizer, u8 *samples,
                              int pitch) {
    int values[64];
#pragma unroll
    for (int y = 0; y < 8; y++) {
        const EightCoefficients row = rows[y];
#pragma unroll
        for (int x = 0; x < 8; x++) values[8 * y + x] = row.values[x] * quantizer[8 * y + x];
    }
    if (!all_within<COEFFICIENT_LIMIT>(values)) return false;
#pragma unroll
    for (int x = 0; x < 8; x++) inverse_dct<8, 11>(values + x);
    if (!all_within<HALFWAY_LIMIT>(values)) return false;
#pragma unroll
    for (int y = 0; y < 8; y++) inverse_dct<1, 18>(values + 8 * y);
#pragma unroll
    for (int y = 0; y < 8; y++) {
        u64 eight = 0;
#pragma unroll
        for (int x = 0; x < 8; x++) eight |= (u64)clamped(values[8 * y + x] + 128, 0, 255) << 8 * x;
        *(u64 *)(samples + y * pitch) = eight;
    }
    return all_within<SAMPLE_LIMIT>(values);
}

// The samples of the kept MCUs: the luma plane, and then any two chroma planes.
struct Planes {
    u8 *luma, *chroma;
    int luma_pitch, chroma_pitch, chroma_size;
    int across, down;
    int left, top;          // of the kept MCUs, in chroma samples
    int last_x, last_y;     // the image's last chroma sample
};

DEVICE Planes planes_of(const Jpeg &jpeg, u8 *at) {
    const int pitch = 8 * jpeg.kept_columns, size = pitch * 8 * jpeg.kept_rows;
    return {at,
            at + size * jpeg.across * jpeg.down,
            pitch * jpeg.across,
            pitch,
            size,
            jpeg.across,
            jpeg.down,
            8 * jpeg.first_column,
            8 * jpeg.first_row,
            (jpeg.width - 1) / jpeg.across,
            (jpeg.height - 1) / jpeg.down};
}

// Halved chroma is blended 3:1 with its nearer neighbour. Quartered chroma is only repeated.
DEVICE int chroma_at(const Planes &planes, const u8 *plane, int x, int y) {
    const int own_x = x >> planes.across / 2, own_y = y >> planes.down / 2;
    const int other_x = clamped(own_x + 2 * (x & 1) - 1, 0, planes.last_x) - planes.left;
    const int other_y = clamped(own_y + 2 * (y & 1) - 1, 0, planes.last_y) - planes.top;
    const int own_row = (own_y - planes.top) * planes.chroma_pitch, column = own_x - planes.left;
    const int own = plane[own_row + column];
    if (planes.down == 1)
        return planes.across == 2 ? (3 * own + plane[own_row + other_x] + 1 + (x & 1)) >> 2 : own;
    const int other_row = other_y * planes.chroma_pitch, near = 3 * own + plane[other_row + column];
    if (planes.across == 1) return (near + 1 + (y & 1)) >> 2;
    const int far = 3 * plane[own_row + other_x] + plane[other_row + other_x];
    return (3 * near + far + 8 - (x & 1)) >> 4;
}

DEVICE u32 pixel_at(const Planes &planes, bool has_chroma, int order, int x, int y) {
    const int luma = planes.luma[(y - planes.top * planes.down) * planes.luma_pitch + x -
                                 planes.left * planes.across];
    if (!has_chroma) return order == ORDER_GRAY ? luma : luma * 0x010101;
    const int cb = chroma_at(planes, planes.chroma, x, y) - 128;
    const int cr = chroma_at(planes, planes.chroma + planes.chroma_size, x, y) - 128;
    const u32 red = clamped(luma + ((91881 * cr + 32768) >> 16), 0, 255);
    const u32 green = clamped(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16), 0, 255);
    const u32 blue = clamped(luma + ((116130 * cb + 32768) >> 16), 0, 255);
    if (order == ORDER_GRAY) return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
    return order == ORDER_BGR ? blue | green << 8 | red << 16 : red | green << 8 | blue << 16;
}

DEVICE void load_pixels(const Packet &packet, u32 *pixels) {
    const u8 *given = (const u8 *)&packet + packet.source;
    const int channels = packet.channels;
    EACH_ITEM(i, packet.width * packet.height) {
        u32 pixel = 0;
        for (int c = 0; c < channels; c++) pixel |= (u32)given[i * channels + c] << 8 * c;
        pixels[i] = pixel;
    }
}

struct ReconstructState {
    u16 quantizers[3][64];
    bool overflows;
};

KERNEL(RECONSTRUCT_THREADS, 2) reconstruct_pixels(ROW_PARAMETERS) {
    BLOCK_SHARED(ReconstructState, state);
    const Packet packet = *(const Packet *)(packets + ROW.packet);
    u8 *workspace = workspaces + ROW.workspace;
    u32 *pixels = (u32 *)workspace;
    if (packet.kind == SOURCE_PIXELS) load_pixels(*(const Packet *)(packets + ROW.packet), pixels);
    if (packet.kind != SOURCE_JPEG || statuses[blockIdx.x] != STATUS_DONE) return;

    const Jpeg &jpeg = *(const Jpeg *)(packets + ROW.packet + packet.source);
    EACH_ITEM(i, 64 * jpeg.components)
        state.quantizers[i / 64][i % 64] = jpeg.quantizers[i / 64][i % 64];
    if (THREAD == 0) state.overflows = false;
    __syncthreads();

    const EightCoefficients *rows = (const EightCoefficients *)(workspace + packet.buffers[0]);
    const int blocks = kept_blocks(jpeg), phases = blocks_per_mcu(jpeg);
    const Planes planes = planes_of(jpeg, (u8 *)(rows + 8 * blocks));
    EACH_ITEM(block, blocks) {
        const int mcu = block / phases, phase = block % phases;
        const int component = max(phase - planes.across * planes.down + 1, 0);
        int x = mcu % jpeg.kept_columns, y = mcu / jpeg.kept_columns, pitch = planes.luma_pitch;
        u8 *plane = planes.luma;
        if (component) {
            plane = planes.chroma + (component - 1) * planes.chroma_size;
            pitch = planes.chroma_pitch;
        } else {
            x = x * planes.across + phase % planes.across;
            y = y * planes.down + phase / planes.across;
        }
        u8 *samples = plane + 8 * (y * pitch + x);
        if (!reconstruct_block(rows + 8 * block, state.quantizers[component], samples, pitch))
            state.overflows = true;
    }
    __syncthreads();
    if (state.overflows) {
        statuses[blockIdx.x] = STATUS_OVERFLOW;
        return;
    }

    const bool swaps = packet.orientation & SWAP_AXES, has_chroma = jpeg.components == 3;
    const int last_x = (swaps ? jpeg.height : jpeg.width) - 1;
    const int last_y = (swaps ? jpeg.width : jpeg.height) - 1;
    EACH_PIXEL(x, y, packet.width, packet.height) {
        const int u = packet.orientation & MIRROR_X ? last_x - packet.left - x : packet.left + x;
        const int v = packet.orientation & MIRROR_Y ? last_y - packet.top - y : packet.top + y;
        pixels[y * packet.width + x] =
            pixel_at(planes, has_chroma, packet.order, swaps ? v : u, swaps ? u : v);
    }
}

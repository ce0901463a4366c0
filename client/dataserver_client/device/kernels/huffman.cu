// Decodes a JPEG's scan into coefficients, with hundreds of threads on one image.
//
// Nothing in a scan says where a block starts. But a decoder that starts at a wrong bit soon falls
// into step with the right one. So the scan is cut into pieces, and each is decoded from a guess.
// A piece that did not start where the one before it ended is decoded again, until all agree.
// Their totals then give each piece its first block's number and DC values, and a last pass writes
// the blocks that are needed. The whole scan is checked, so a flaw outside the crop shows too.

enum {
    HUFFMAN_THREADS = 512,
    QUICK_BITS = 10,
    SHORTEST_PIECE_BITS = 1024,
    // A scan that repeats itself, as a flat picture's does, may never fall into step. Each round
    // then settles one piece, so the rounds stop when they have cost this many bits in a row.
    MOST_SERIAL_BITS = 1 << 17,
    LEAST_ROUNDS = 8,
    END_OF_BLOCK = 64,
};

// A step is what one code means: its bits with its value's, its value's bits alone, and how many
// coefficients it passes. No valid code has the step 0.
DEVICE u32 step_of(int length, int symbol, bool is_dc) {
    int zeros = symbol >> 4, bits = symbol & 15;
    if (is_dc) return symbol > 11 ? 0 : (length + bits) | bits << 5 | 1 << 9;
    if (symbol == 0) return length | END_OF_BLOCK << 9;
    if (bits > 10 || (bits == 0 && zeros != 15)) return 0;
    return (length + bits) | bits << 5 | (zeros + 1) << 9;
}

struct HuffmanCode {
    u16 quick[1 << QUICK_BITS];  // the steps of short codes
    int ends[16];                // for each length, the first 16 bits that are past its codes
    int firsts[16];              // for each length, its first symbol's index less its first code
    u8 symbols[256];
};

DEVICE u32 search(const HuffmanCode &code, int word, int shortest, int longest, bool is_dc) {
    for (int length = shortest; length <= longest; length++)
        if (word < code.ends[length - 1]) {
            int index = code.firsts[length - 1] + (word >> (16 - length));
            return step_of(length, code.symbols[index & 255], is_dc);
        }
    return 0;
}

// The reader always holds more than 32 bits, and loads each word one refill before it is needed.
struct BitReader {
    const u32 *next;
    u64 window;
    u32 ahead;
    int held;
};

DEVICE u64 big_endian(u32 word) { return __byte_perm(word, 0, 0x0123); }

DEVICE BitReader reader_at(const u32 *scan, u32 bit) {
    const u32 *word = scan + bit / 32;
    u64 window = (big_endian(word[0]) << 32 | big_endian(word[1])) << bit % 32;
    return {word + 3, window, word[2], 64 - (int)(bit % 32)};
}

DEVICE void skip(BitReader &reader, int bits) {
    reader.window <<= bits;
    reader.held -= bits;
    if (reader.held <= 32) {
        reader.window |= big_endian(reader.ahead) << (32 - reader.held);
        reader.held += 32;
        reader.ahead = *reader.next++;
    }
}

// The decoder's state between two blocks. The sums wrap around, since a guess may read nonsense.
struct ScanPlace {
    u32 bit;
    int phase;  // which of its MCU's blocks comes next
    u32 block, dc[3];
    bool is_bad;
};

struct ScanState {
    HuffmanCode codes[3][2];
    u8 zigzag[64];
    u32 starts[HUFFMAN_THREADS], ends[HUFFMAN_THREADS];  // bit << 3 | phase
    u32 totals[HUFFMAN_THREADS][4];                      // of the blocks, and of each DC
    u16 queue[HUFFMAN_THREADS];
    bool is_bad[HUFFMAN_THREADS];
    int queued[2], status;
};

// Decodes whole blocks, until one ends at or after `end_bit`, or `end_block` is next. It is one
// flat loop, so that a warp's threads stay together whatever their blocks hold.
template <bool WRITES>
DEVICE void decode_blocks(const Jpeg &jpeg, const ScanState &state, ScanPlace &place, u32 end_bit,
                          u32 end_block, short *coefficients) {
    const int luma = jpeg.across * jpeg.down, phases = blocks_per_mcu(jpeg);
    const int last_column = jpeg.columns - jpeg.first_column - 1, first_column = -jpeg.first_column;
    const u32 kept_columns = jpeg.kept_columns, kept_rows = jpeg.kept_rows;
    int column = 0, row = 0;  // counted from the first kept MCU
    if (WRITES) {
        column = place.block / phases % jpeg.columns - jpeg.first_column;
        row = place.block / phases / jpeg.columns - jpeg.first_row;
    }
    BitReader reader = reader_at((const u32 *)((const u8 *)&jpeg + jpeg.scan), place.bit);
    int next = 0;  // the block's next coefficient
    while (next || (place.bit < end_bit && place.block < end_block)) {
        const int component = max(place.phase - luma + 1, 0);
        const HuffmanCode &code = state.codes[component][next != 0];
        const u32 word = (u32)(reader.window >> 32);
        u32 step = code.quick[word >> (32 - QUICK_BITS)];
        if (!step) step = search(code, word >> 16, QUICK_BITS + 1, 16, !next);
        if (!step) step = 1 | 1 << 9, place.is_bad = true;
        const int bits = step & 31, passed = step >> 9, all = (1 << (step >> 5 & 15)) - 1;
        int value = word >> (32 - bits) & all;
        value -= value <= all / 2 ? all : 0;
        skip(reader, bits);
        place.bit += bits;
        if (!next) {
#pragma unroll
            for (int c = 0; c < 3; c++)
                if (c == component) value = place.dc[c] += value;
            if (WRITES && value != (short)value) place.is_bad = true;
        }
        next += passed;
        if (next > 64 && passed != END_OF_BLOCK) place.is_bad = true;
        if (WRITES && value && next <= 64 && (u32)column < kept_columns && (u32)row < kept_rows) {
            int block = (row * kept_columns + column) * phases + place.phase;
            coefficients[block * 64 + state.zigzag[next - 1]] = (short)value;
        }
        if (next >= 64) {
            next = 0;
            place.block++;
            if (++place.phase == phases) {
                place.phase = 0;
                if (WRITES && column++ == last_column) column = first_column, row++;
            }
        }
    }
}

// Decodes the rest of a run of blocks, which must end within the last byte before `end_bit`.
DEVICE void finish_run(const Jpeg &jpeg, ScanState &state, ScanPlace place, u32 end_bit,
                       u32 end_block, short *coefficients) {
    decode_blocks<true>(jpeg, state, place, end_bit, end_block, coefficients);
    if (place.is_bad || place.block != end_block || end_bit - place.bit >= 8)
        state.status = STATUS_DAMAGED;
}

static __device__ const u8 zigzag_places[64] = ZIGZAG;

DEVICE void prepare_codes(const Jpeg &jpeg, ScanState &state) {
    const int tables = 2 * jpeg.components;
    EACH_ITEM(n, tables) {
        HuffmanCode &code = state.codes[n / 2][n % 2];
        for (int i = 0, word = 0, index = 0; i < 16; i++, word *= 2) {
            int count = jpeg.tables[n / 2][n % 2].counts[i];
            code.firsts[i] = index - word;
            word += count, index += count;
            code.ends[i] = word << (15 - i);
        }
    }
    EACH_ITEM(i, tables * 256) {
        int n = i / 256;
        state.codes[n / 2][n % 2].symbols[i % 256] = jpeg.tables[n / 2][n % 2].symbols[i % 256];
    }
    EACH_ITEM(i, 64) state.zigzag[i] = zigzag_places[i];
    __syncthreads();
    EACH_ITEM(i, tables << QUICK_BITS) {
        int n = i >> QUICK_BITS, prefix = i % (1 << QUICK_BITS);
        HuffmanCode &code = state.codes[n / 2][n % 2];
        code.quick[prefix] = search(code, prefix << (16 - QUICK_BITS), 1, QUICK_BITS, n % 2 == 0);
    }
}

// Finds where all pieces but the last start and end. False if they do not agree in time.
DEVICE bool settle_pieces(const Jpeg &jpeg, ScanState &state, int pieces, u32 piece_bits) {
    const int rounds = max(MOST_SERIAL_BITS / max((int)piece_bits, 1), (int)LEAST_ROUNDS);
    state.starts[THREAD] = ~0u;
    state.ends[THREAD] = THREAD < pieces ? (THREAD + 1) * piece_bits << 3 : 0;
    __syncthreads();
    for (int round = 0;; round++) {
        // The queue packs the few pieces that are left into few warps.
        const u32 start = THREAD ? state.ends[THREAD - 1] : 0;
        if (THREAD < pieces - 1 && state.starts[THREAD] != start) {
            state.starts[THREAD] = start;
            state.queue[atomicAdd(&state.queued[round % 2], 1)] = THREAD;
        }
        __syncthreads();
        const int queued = state.queued[round % 2];
        if (!queued || round == rounds) return !queued;
        if (THREAD == 0) state.queued[1 - round % 2] = 0;
        if (THREAD < queued) {
            const int piece = state.queue[THREAD];
            ScanPlace place = {state.starts[piece] >> 3, (int)(state.starts[piece] & 7)};
            decode_blocks<false>(jpeg, state, place, (piece + 1) * piece_bits, ~0u, 0);
            state.ends[piece] = place.bit << 3 | place.phase;
            state.is_bad[piece] = place.is_bad;
            state.totals[piece][0] = place.block;
            for (int c = 0; c < 3; c++) state.totals[piece][1 + c] = place.dc[c];
        }
        __syncthreads();
    }
}

DEVICE void decode_pieces(const Jpeg &jpeg, ScanState &state, u32 scan_bits, short *coefficients) {
    const int pieces = clamped(scan_bits / SHORTEST_PIECE_BITS, 1, HUFFMAN_THREADS);
    const u32 piece_bits = scan_bits / pieces, per_row = jpeg.columns * blocks_per_mcu(jpeg);
    if (!settle_pieces(jpeg, state, pieces, piece_bits)) {
        state.status = STATUS_OUT_OF_STEP;
        return;
    }
    EACH_ITEM(n, 4) {  // Each piece's own totals become the totals before it.
        u32 sum = 0;
        for (int piece = 0; piece < pieces; piece++) {
            u32 own = piece < pieces - 1 ? state.totals[piece][n] : 0;
            state.totals[piece][n] = sum;
            sum += own;
        }
    }
    __syncthreads();
    if (THREAD >= pieces) return;
    const u32 start = THREAD ? state.ends[THREAD - 1] : 0, *before = state.totals[THREAD];
    ScanPlace place = {start >> 3, (int)(start & 7), before[0], {before[1], before[2], before[3]}};
    if (THREAD == pieces - 1)
        return finish_run(jpeg, state, place, scan_bits, jpeg.rows * per_row, coefficients);
    const u32 first = jpeg.first_row * per_row, end = first + jpeg.kept_rows * per_row;
    if (state.totals[THREAD + 1][0] > first)
        decode_blocks<true>(jpeg, state, place, (THREAD + 1) * piece_bits, end, coefficients);
    if (place.is_bad || state.is_bad[THREAD]) state.status = STATUS_DAMAGED;
}

KERNEL(HUFFMAN_THREADS, 2) decode_huffman(ROW_PARAMETERS) {
    BLOCK_SHARED(ScanState, state);
    const Packet &packet = *(const Packet *)(packets + ROW.packet);
    if (packet.kind != SOURCE_JPEG || jpeg_of(packet).is_damaged) {
        statuses[blockIdx.x] = packet.kind == SOURCE_JPEG ? STATUS_DAMAGED : STATUS_DONE;
        return;
    }
    const Jpeg &jpeg = jpeg_of(packet);
    const u32 *starts = (const u32 *)(&jpeg + 1);
    short *coefficients = (short *)(workspaces + ROW.workspace + packet.buffers[0]);
    if (THREAD == 0) state.queued[0] = 0, state.status = STATUS_DONE;
    EACH_ITEM(i, 8 * kept_blocks(jpeg)) ((EightCoefficients *)coefficients)[i] = {};
    prepare_codes(jpeg, state);
    if (jpeg.intervals == 1) {
        decode_pieces(jpeg, state, starts[1], coefficients);
    } else {  // Each restart interval starts at a known bit, so there is nothing to guess.
        __syncthreads();
        const u32 each = jpeg.interval * blocks_per_mcu(jpeg);
        const u32 total = jpeg.columns * jpeg.rows * blocks_per_mcu(jpeg);
        EACH_ITEM(i, jpeg.intervals) {
            ScanPlace place = {starts[i], 0, i * each};
            finish_run(jpeg, state, place, starts[i + 1], min((i + 1) * each, total), coefficients);
        }
    }
    __syncthreads();
    if (THREAD == 0) statuses[blockIdx.x] = state.status;
}

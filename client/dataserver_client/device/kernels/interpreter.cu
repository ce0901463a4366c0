// Runs a packet's instructions in order. Each reads the picture that the one before it left.

enum { INTERPRETER_THREADS = 256 };

// RESTORE makes the picture at `offset` in the workspace the current one. SAVE copies it there.
struct SaveArguments {
    int offset, channels, is_float;
};

DEVICE void save(const Picture &source, u8 *target) {
    EACH_ITEM(i, source.width * source.height * (source.is_float ? 4 : 1))
        ((u32 *)target)[i] = ((const u32 *)source.at)[i];
}

template <class Item>
DEVICE void write_output(const Context &context, const Picture &source, const Output &output,
                         u8 *outputs) {
    if (context.instruction.op == OP_STORE)
        store<Item>(context, source, output, outputs);
    else
        copy_out<Item>(context, output, outputs);
}

// Makes `target` from `source`. It may change the target's channels or type.
DEVICE void transform(const Context &context, const Picture &source, Picture &target) {
    switch (context.instruction.op) {
    case OP_CUT:
        return source.is_float ? cut<FloatPixel>(context, source, target)
                               : cut<u32>(context, source, target);
    case OP_RESAMPLE_ACROSS:
    case OP_RESAMPLE_DOWN:
        return source.is_float ? resample<FloatPixel, double>(context, source, target)
                               : resample<u32, int>(context, source, target);
    case OP_LOOK_UP: return look_up_floats(context, source, target);
    case OP_SUBTRACT_DIVIDE: return subtract_divide(context, source, target);
    case OP_SUBTRACT_SCALE: return subtract_scale(context, source, target);
    case OP_ROUND_TO_HALF: return round_to_half(source, target);
    case OP_BRIGHTNESS:
    case OP_CONTRAST:
    case OP_SOLARIZE:
    case OP_SOLARIZE_ADD:
    case OP_POSTERIZE:
    case OP_INVERT: return map_levels(context, source, target);
    case OP_SATURATION:
    case OP_HUE:
    case OP_GRAY: return mix_channels(context, source, target);
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE: return spread_levels(context, source, target);
    case OP_SHARPNESS: return sharpen(context, source, target);
    case OP_GAUSSIAN_BLUR:
        return source.is_float ? blur<FloatPixel>(context, source, target)
                               : blur<u32>(context, source, target);
    case OP_BOX_BLUR: return blur_by_boxes(context, source, target);
    case OP_AFFINE: return map_affine(context, source, target);
    case OP_ERASE: return erase(context, source, target);
    }
}

struct InterpreterState {
    u32 words[SHARED_WORDS];
};

KERNEL(INTERPRETER_THREADS, 2) run_instructions(ROW_PARAMETERS) {
    BLOCK_SHARED(InterpreterState, state);
    if (statuses[blockIdx.x] != STATUS_DONE) return;
    const Packet &packet = *(const Packet *)(packets + ROW.packet);
    u8 *workspace = workspaces + ROW.workspace;
    Picture picture = {};
    for (int n = 0; n < packet.instruction_count; n++) {
        const Instruction &instruction = ((const Instruction *)(&packet + 1))[n];
        const Context context = {instruction, (const u8 *)&packet + instruction.constant,
                                 workspace + packet.scratch, state.words};
        const int op = instruction.op, width = instruction.width, height = instruction.height;
        const SaveArguments &saved = *(const SaveArguments *)instruction.ints;
        const StoreArguments &stored = *(const StoreArguments *)instruction.ints;
        if (op == OP_SKIP) continue;
        if (op == OP_RESTORE) {
            picture = {workspace + saved.offset, width, height, saved.channels, saved.is_float != 0};
            continue;
        }
        if (op == OP_SAVE) {
            save(picture, workspace + saved.offset);
        } else if (op == OP_STORE || op == OP_COPY_OUT) {
            const Output &output = ((const Output *)(&ROW + 1))[stored.output];
            if (stored.item_bytes == 1) write_output<u8>(context, picture, output, outputs);
            if (stored.item_bytes == 2) write_output<u16>(context, picture, output, outputs);
            if (stored.item_bytes == 4) write_output<u32>(context, picture, output, outputs);
        } else {
            u8 *buffer = workspace + packet.buffers[picture.at == workspace + packet.buffers[0]];
            Picture target = {buffer, width, height, picture.channels, picture.is_float};
            transform(context, picture, target);
            picture = target;
        }
        __syncthreads();
    }
}

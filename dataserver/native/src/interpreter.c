/* Takes each image through its instructions, between two buffers that stay in the CPU's cache. */
#include "augment.h"

#define LARGEST_FACTOR 4194304.0
#define LARGEST_ENTRY 1e290 /* of a matrix, so that no place overflows */
#define WIDEST_BOX_SIGMA 1000.0
#define MOST_PIXELS (1 << 30) /* so that a place in a padded plane fits an int */

static bool within(double value, double low, double high) { return value >= low && value <= high; }

static bool is_shape(Planes shape) {
    return within(shape.width, 1, LONGEST_SIDE) && within(shape.height, 1, LONGEST_SIDE) &&
           area_of(shape) <= MOST_PIXELS && shape.channels <= LONGEST_SIDE;
}

static bool can_erase(const Instruction *erase, Planes shape) {
    const int *ints = erase->ints;
    bool sound = within(ints[0], 0, shape.width) && within(ints[2], 0, shape.width - ints[0]) &&
                 within(ints[1], 0, shape.height) && within(ints[3], 0, shape.height - ints[1]) &&
                 within(ints[4], ERASE_VALUES, ERASE_NOISE) && within(ints[5], 1, 6) &&
                 (ints[5] == 1 || ints[5] == shape.channels);
    for (int i = 0; i < 6; i++)
        sound &= within(erase->reals[i], -1e9, 1e9);
    return sound;
}

static bool can_map(const Instruction *affine) {
    bool sound = within(affine->ints[0], FILTER_NEAREST, FILTER_BICUBIC) &&
                 within(affine->ints[1], 1, MOST_FILL_BYTES);
    for (int i = 0; i < 6; i++)
        sound &= within(affine->reals[i], -LARGEST_ENTRY, LARGEST_ENTRY);
    return sound;
}

/* Changes `shape` to that of the result. False if the instruction cannot run on such an image. */
static bool follow_instruction(const Instruction *instruction, Planes *shape) {
    const int *ints = instruction->ints;
    bool has_colors = shape->channels == 1 || shape->channels == 3;
    bool has_factor = within(instruction->reals[0], -LARGEST_FACTOR, LARGEST_FACTOR);
    switch (instruction->op) {
    case OP_SKIP:
    case OP_INVERT:
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE: return true;
    case OP_BRIGHTNESS:
    case OP_SHARPNESS: return has_factor;
    case OP_CONTRAST:
    case OP_SATURATION: return has_colors && has_factor;
    case OP_HUE: return has_colors && within(ints[0], -255, 255);
    case OP_GRAY:
        shape->channels = ints[0] ? ints[0] : shape->channels;
        return has_colors && (shape->channels == 1 || shape->channels == 3);
    case OP_SOLARIZE: return within(ints[0], 0, 256);
    case OP_SOLARIZE_ADD: return within(ints[0], 0, 128);
    case OP_POSTERIZE: return within(ints[0], 0, 8);
    case OP_GAUSSIAN_BLUR:
        return within(ints[0], 0, WIDEST_BLUR_RADIUS) && within(ints[1], 0, WIDEST_BLUR_RADIUS) &&
               instruction->reals[0] > 0;
    case OP_BOX_BLUR: return within(instruction->reals[0], 0, WIDEST_BOX_SIGMA);
    case OP_AFFINE:
        shape->width = instruction->width;
        shape->height = instruction->height;
        return is_shape(*shape) && can_map(instruction);
    case OP_ERASE: return can_erase(instruction, *shape);
    default: return false;
    }
}

static Loop *loop_for(int op) {
    if (op == OP_SHARPNESS || op == OP_GAUSSIAN_BLUR || op == OP_BOX_BLUR)
        return filter_planes;
    return op == OP_AFFINE ? map_affine : adjust_colors;
}

static Planes planes_of(Image image) {
    return (Planes){image.at, image.width, image.height, image.channels};
}

static Image image_in(Planes planes) {
    return (Image){planes.at,    planes.height, planes.width,   planes.channels,
                   planes.width, 1,             area_of(planes)};
}

static bool is_planar(Image image) {
    return image.dx == 1 && (image.height == 1 || image.dy == image.width) &&
           (image.channels == 1 || image.dc == image.width * image.height);
}

typedef struct {
    uint8_t *at;
    Size size;
} Buffer;

/* Gives `planes` the buffer that does not hold `kept`. False if memory ran out. */
static bool place_planes(Planes *planes, Buffer buffers[2], const uint8_t *kept) {
    Buffer *buffer = &buffers[buffers[0].at == kept];
    if (buffer->size < size_of(*planes)) {
        free(buffer->at);
        buffer->size = size_of(*planes);
        buffer->at = malloc(buffer->size);
    }
    return (planes->at = buffer->at);
}

static Outcome run_image(Image source, Image target, const uint8_t *program, Size stride,
                         Size steps, Buffer buffers[2]) {
    Instruction instruction;
    for (; steps; steps--) { /* so that the last instruction with any work can fill the target */
        memcpy(&instruction, program + (steps - 1) * stride, sizeof instruction);
        if (instruction.op != OP_SKIP)
            break;
    }
    Planes now = planes_of(source);
    if (!is_shape(now))
        return BAD_INSTRUCTION;
    if (steps && !is_planar(source)) {
        if (!place_planes(&now, buffers, source.at))
            return OUT_OF_MEMORY;
        copy_image(source, image_in(now), 1);
    }
    for (Size step = 0; step < steps; step++) {
        memcpy(&instruction, program + step * stride, sizeof instruction);
        Planes next = now;
        if (!follow_instruction(&instruction, &next))
            return BAD_INSTRUCTION;
        if (instruction.op == OP_SKIP)
            continue;
        if (step == steps - 1 && is_planar(target) && size_of(next) == size_of(planes_of(target)))
            next.at = target.at;
        else if (!place_planes(&next, buffers, now.at))
            return OUT_OF_MEMORY;
        Scratch scratch;
        scratch_open(&scratch);
        bool done = loop_for(instruction.op)(&instruction, now, next, &scratch);
        scratch_close(&scratch);
        if (!done)
            return OUT_OF_MEMORY;
        source = image_in(now = next);
    }
    if (now.width != target.width || now.height != target.height || now.channels != target.channels)
        return BAD_INSTRUCTION;
    if (source.at != target.at)
        copy_image(source, target, 1);
    return RAN;
}

Outcome run_instructions(const Batch *source, const Batch *target, const uint8_t *program,
                         Size steps) {
    Buffer buffers[2] = {0};
    Outcome outcome = RAN;
    for (Size i = 0; outcome == RAN && i < target->count; i++)
        outcome = run_image(image_of(source, i), image_of(target, i),
                            program + (steps ? i * sizeof(Instruction) : 0),
                            target->count * sizeof(Instruction), steps, buffers);
    free(buffers[0].at);
    free(buffers[1].at);
    return outcome;
}

/* The functions that Python calls to make pixels and random draws. */
#include "arguments.h"
#include "augment.h"

static bool is_side(Size length) { return length >= 1 && length <= LONGEST_SIDE; }

static PyObject *py_resize(PyObject *module, PyObject *arguments) {
    PyObject *source_object, *target_object;
    Py_ssize_t width, height, x, y;
    int kernel;
    if (!PyArg_ParseTuple(arguments, "OOnnnni", &source_object, &target_object, &width, &height, &x,
                          &y, &kernel))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, source_object, 3, false);
    Batch target = hold_batch(&call, target_object, 3, true);
    Image from = source.first, to = target.first;
    require(&call, source.item == 1 && target.item == 1 && from.channels == to.channels,
            "source and target must be uint8, with channels alike");
    require(&call, kernel >= NEAREST && kernel <= BICUBIC, "no such interpolation");
    if (require(&call,
                is_side(from.width) && is_side(from.height) && is_side(width) && is_side(height),
                "every side must be from 1 to 16777216"))
        require(&call, x >= 0 && y >= 0 && x <= width - to.width && y <= height - to.height,
                "the window lies outside the resized image");
    if (!call.failed && !is_empty(&target)) {
        bool done;
        Py_BEGIN_ALLOW_THREADS
        done = resize_window(from, to, width, height, x, y, kernel);
        Py_END_ALLOW_THREADS
        require_memory(&call, done);
    }
    return finish(&call);
}

/* One row of a plan: the box that is resized, its new size, and the window's corner in that. */
typedef struct {
    int64_t left, top, width, height, new_width, new_height, x, y;
} Move;

static bool move_fits(Move move, Image from, Image to) {
    return is_side(move.width) && is_side(move.height) && is_side(move.new_width) &&
           is_side(move.new_height) && move.left >= 0 && move.top >= 0 && move.x >= 0 &&
           move.y >= 0 && move.left <= from.width - move.width &&
           move.top <= from.height - move.height && move.x <= move.new_width - to.width &&
           move.y <= move.new_height - to.height;
}

static PyObject *py_resize_batch(PyObject *module, PyObject *arguments) {
    PyObject *objects[4];
    int kernel;
    if (!PyArg_ParseTuple(arguments, "OOOOi", objects, objects + 1, objects + 2, objects + 3,
                          &kernel))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, objects[0], 4, false);
    Batch target = hold_batch(&call, objects[1], 4, true);
    Span plan = hold_bytes(&call, objects[2], false), flips = hold_bytes(&call, objects[3], false);
    bool fits = true, done = true;
    require(&call,
            source.count == target.count && source.item == 1 && target.item == 1 &&
                source.first.channels == target.first.channels,
            "source and target must be uint8, and alike in count and channels");
    require(&call, holds(plan, target.count, sizeof(Move)) && holds(flips, target.count, 2),
            "the plan must have the shape (N, 8), and flips (N, 2)");
    if (require(&call, kernel >= NEAREST && kernel <= BICUBIC, "no such interpolation")) {
        Py_BEGIN_ALLOW_THREADS
        for (Size i = 0; fits && done && i < target.count; i++) {
            Move move;
            memcpy(&move, plan.at + i * sizeof move, sizeof move);
            fits = move_fits(move, source.first, target.first);
            if (!fits || is_empty(&target))
                continue;
            Image box = part_of(image_of(&source, i), move.left, move.top, move.width, move.height);
            done = resize_window(box, flipped(image_of(&target, i), flips.at + 2 * i),
                                 move.new_width, move.new_height, move.x, move.y, kernel);
        }
        Py_END_ALLOW_THREADS
    }
    require(&call, fits, "a box or a window lies outside its image, or is too large");
    require_memory(&call, done);
    return finish(&call);
}

static PyObject *py_cut(PyObject *module, PyObject *arguments) {
    PyObject *objects[5];
    int padding;
    if (!PyArg_ParseTuple(arguments, "OOOOiO", objects, objects + 1, objects + 2, objects + 3,
                          &padding, objects + 4))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, objects[0], 4, false);
    Batch target = hold_batch(&call, objects[1], 4, true);
    Span corners = hold_bytes(&call, objects[2], false);
    Span flips = hold_bytes(&call, objects[3], false), fill = hold_bytes(&call, objects[4], false);
    bool empty = is_empty(&target), near = true;
    require(&call,
            source.count == target.count && source.item == target.item &&
                source.first.channels == target.first.channels,
            "source and target must be alike in count, channels and type");
    require(&call, holds(corners, target.count, 16) && holds(flips, target.count, 2),
            "corners and flips must have the shape (N, 2)");
    require(&call, empty || holds(fill, target.first.channels, target.item),
            "fill must have one value a channel");
    require(&call, padding >= PAD_CONSTANT && padding <= PAD_SYMMETRIC, "no such padding");
    if (require(&call, empty || !is_empty(&source), "the source images are empty")) {
        Py_BEGIN_ALLOW_THREADS
        for (Size i = 0; near && i < target.count; i++) {
            int64_t x = index_at(corners, 2 * i), y = index_at(corners, 2 * i + 1);
            near = x >= -FARTHEST_CORNER && x <= FARTHEST_CORNER && y >= -FARTHEST_CORNER &&
                   y <= FARTHEST_CORNER;
            if (!near || empty)
                continue;
            Image window = flipped(image_of(&target, i), flips.at + 2 * i);
            cut_window(image_of(&source, i), window, target.item, x, y, padding,
                       (uint8_t *)fill.at);
        }
        Py_END_ALLOW_THREADS
    }
    require(&call, near, "a corner is out of range");
    return finish(&call);
}

static PyObject *py_blend_row(PyObject *module, PyObject *arguments) {
    PyObject *objects[2];
    int type;
    float own_weight, other_weight;
    if (!PyArg_ParseTuple(arguments, "OOiff", objects, objects + 1, &type, &own_weight,
                          &other_weight))
        return NULL;
    Call call = {0};
    Span target = hold_bytes(&call, objects[0], true), other = hold_bytes(&call, objects[1], false);
    Size done = 0, count = target.size / (type == BLEND_FLOAT ? 4 : 2);
    require(&call, type >= BLEND_FLOAT && type <= BLEND_BFLOAT, "no such type");
    if (require(&call, target.size == other.size, "the rows differ in size")) {
        Py_BEGIN_ALLOW_THREADS
        done = blend_row((uint8_t *)target.at, other.at, count, type, own_weight, other_weight);
        Py_END_ALLOW_THREADS
    }
    return finish_with(&call, done);
}

static PyObject *py_lookup(PyObject *module, PyObject *arguments) {
    PyObject *objects[3];
    if (!PyArg_ParseTuple(arguments, "OOO", objects, objects + 1, objects + 2))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, objects[0], 4, false);
    Span table = hold_bytes(&call, objects[1], false);
    Batch target = hold_batch(&call, objects[2], 4, true);
    require_same_shape(&call, &source, &target);
    require(&call, source.item == 1 && (target.item == 2 || target.item == 4),
            "need a uint8 source and a target of a 2- or 4-byte type");
    require(&call, holds(table, target.first.channels, 256 * target.item),
            "the table must have the shape (C, 256)");
    if (!call.failed && !is_empty(&target)) {
        Py_BEGIN_ALLOW_THREADS
        look_up(&source, table.at, &target);
        Py_END_ALLOW_THREADS
    }
    return finish(&call);
}

static PyObject *py_subtract_scale(PyObject *module, PyObject *arguments) {
    PyObject *objects[3];
    float scale;
    if (!PyArg_ParseTuple(arguments, "OOfO", objects, objects + 1, &scale, objects + 2))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, objects[0], 4, false);
    Batch mean = hold_batch(&call, objects[1], 4, false);
    Batch target = hold_batch(&call, objects[2], 4, true);
    require_same_shape(&call, &source, &target);
    require_same_shape(&call, &mean, &target);
    require(&call, (source.item == 1 || source.item == 4) && mean.item == 4 && target.item == 4,
            "need a uint8 or float32 source, and a float32 mean and target");
    if (!call.failed && !is_empty(&target)) {
        Py_BEGIN_ALLOW_THREADS
        subtract_scale(&source, &mean, scale, &target);
        Py_END_ALLOW_THREADS
    }
    return finish(&call);
}

static PyObject *py_run_instructions(PyObject *module, PyObject *arguments) {
    PyObject *objects[3];
    if (!PyArg_ParseTuple(arguments, "OOO", objects, objects + 1, objects + 2))
        return NULL;
    Call call = {0};
    Batch source = hold_batch(&call, objects[0], 4, false);
    Batch target = hold_batch(&call, objects[1], 4, true);
    Span program = hold_bytes(&call, objects[2], false);
    require(&call, source.count == target.count && source.item == 1 && target.item == 1,
            "source and target must be uint8, and alike in count");
    if (!call.failed && !is_empty(&target)) {
        Size steps = program.size / (Size)sizeof(Instruction) / target.count;
        Outcome outcome = RAN;
        require(&call, holds(program, steps * target.count, sizeof(Instruction)),
                "the program must be instructions of the shape (steps, N)");
        if (require(&call, !is_empty(&source), "the source images are empty")) {
            Py_BEGIN_ALLOW_THREADS
            outcome = run_instructions(&source, &target, program.at, steps);
            Py_END_ALLOW_THREADS
        }
        require(&call, outcome != BAD_INSTRUCTION,
                "an image's instructions are not sound, or do not end in the target's shape");
        require_memory(&call, outcome != OUT_OF_MEMORY);
    }
    return finish(&call);
}

static PyObject *py_noise(PyObject *module, PyObject *arguments) {
    PyObject *target;
    int keys[2];
    if (!PyArg_ParseTuple(arguments, "Oii", &target, keys, keys + 1))
        return NULL;
    Call call = {0};
    Span values = hold_bytes(&call, target, true);
    if (require(&call, values.size % 4 == 0 && (uintptr_t)values.at % 4 == 0,
                "the target must be aligned float32")) {
        Py_BEGIN_ALLOW_THREADS
        make_noise((float *)values.at, values.size / 4, keys[0], keys[1]);
        Py_END_ALLOW_THREADS
    }
    return finish(&call);
}

static PyObject *py_uniforms(PyObject *module, PyObject *arguments) {
    PyObject *objects[2];
    unsigned long long key;
    if (!PyArg_ParseTuple(arguments, "OKO", objects, &key, objects + 1))
        return NULL;
    Call call = {0};
    Span counters = hold_bytes(&call, objects[0], false);
    Span into = hold_bytes(&call, objects[1], true);
    require(&call, counters.size % 8 == 0 && (!counters.size || into.size % counters.size == 0),
            "need int64 counters, and as many float64 for each");
    for (Size i = 0; !call.failed && into.size && i < counters.size / 8; i++)
        draw_uniforms(index_at(counters, i), key, (uint8_t *)into.at + 8 * i, counters.size,
                      into.size / counters.size);
    return finish(&call);
}

PyMethodDef pixel_functions[] = {
    {"resize", py_resize, METH_VARARGS, NULL},
    {"resize_batch", py_resize_batch, METH_VARARGS, NULL},
    {"blend_row", py_blend_row, METH_VARARGS, NULL},
    {"cut", py_cut, METH_VARARGS, NULL},
    {"lookup", py_lookup, METH_VARARGS, NULL},
    {"subtract_scale", py_subtract_scale, METH_VARARGS, NULL},
    {"run_instructions", py_run_instructions, METH_VARARGS, NULL},
    {"noise", py_noise, METH_VARARGS, NULL},
    {"uniforms", py_uniforms, METH_VARARGS, NULL},
    {0},
};

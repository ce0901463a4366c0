/* The Python face of the extension. It checks every shape and bound, then releases the GIL. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>

#include "arguments.h"
#include "augment.h"

bool use_avx2;

/* Copies the entries, so that another thread cannot change them once they are checked. */
static Entry *hold_entries(Call *call, PyObject *const objects[4], Size *count, Scratch *scratch) {
    Span places = hold_bytes(call, objects[0], false), sizes = hold_bytes(call, objects[1], false);
    Span into = hold_bytes(call, objects[2], true), starts = hold_bytes(call, objects[3], false);
    *count = places.size / 8;
    require(call, holds(places, *count, 8) && holds(sizes, *count, 8) && holds(starts, *count, 8),
            "the index arrays must be int64 and equally long");
    Entry *entries = scratch_take(scratch, *count, sizeof *entries);
    require_memory(call, entries);
    for (Size i = 0; !call->failed && i < *count; i++) {
        int64_t place = index_at(places, i), size = index_at(sizes, i), start = index_at(starts, i);
        if (require(call, size >= 0 && start >= 0 && start <= into.size - size,
                    "an entry lies outside the target") &&
            require(call, place >= 0 && place <= INT64_MAX - size, "an offset is out of range"))
            entries[i] = (Entry){place, size, (uint8_t *)into.at + start};
    }
    return entries;
}

static void raise_errno(Call *call, int fault, const char *path) {
    errno = fault;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
    call->failed = true;
}

static PyObject *py_gather(PyObject *module, PyObject *arguments) {
    PyObject *objects[4];
    int fd, fault = 0;
    if (!PyArg_ParseTuple(arguments, "iOOOO", &fd, objects, objects + 1, objects + 2, objects + 3))
        return NULL;
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Size count, culprit = 0;
    Entry *entries = hold_entries(&call, objects, &count, &scratch);
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        fault = gather_entries(fd, entries, count, &culprit);
        Py_END_ALLOW_THREADS
    }
    if (fault == DIFFERENT) {
        PyErr_Format(PyExc_EOFError, "the file ends before byte %lld",
                     (long long)(entries[culprit].place + entries[culprit].size));
        call.failed = true;
    } else if (fault) {
        raise_errno(&call, fault, NULL);
    }
    scratch_close(&scratch);
    return finish(&call);
}

static PyObject *py_read_files(PyObject *module, PyObject *arguments) {
    PyObject *names_object, *objects[4], *times_object = Py_None;
    int directory, fault = 0;
    if (!PyArg_ParseTuple(arguments, "iOOOOO|O", &directory, &names_object, objects, objects + 1,
                          objects + 2, objects + 3, &times_object))
        return NULL;
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Size count, culprit = 0;
    Span names = hold_bytes(&call, names_object, false);
    Entry *entries = hold_entries(&call, objects, &count, &scratch);
    const int64_t *times = NULL;
    if (!call.failed && times_object != Py_None) {
        Span held = hold_bytes(&call, times_object, false);
        require(&call, held.size == count * 8 && (!count || (uintptr_t)held.at % 8 == 0),
                "the times must be aligned int64, one for each file");
        times = (const int64_t *)held.at;
    }
    for (Size i = 0; !call.failed && i < count; i++) {
        int64_t place = entries[i].place;
        require(&call, place < names.size && memchr(names.at + place, 0, names.size - place),
                "a name lies outside the names or lacks its NUL");
    }
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        fault = read_whole_files(directory, (const char *)names.at, entries, times, count,
                                 &culprit);
        Py_END_ALLOW_THREADS
    }
    if (fault && fault != DIFFERENT)
        raise_errno(&call, fault, (const char *)names.at + entries[culprit].place);
    scratch_close(&scratch);
    release(&call);
    return call.failed ? NULL : PyLong_FromSsize_t(fault ? culprit : -1);
}

static PyObject *py_gather_files(PyObject *module, PyObject *arguments) {
    PyObject *names_object, *files_object, *objects[4];
    int fault = 0;
    if (!PyArg_ParseTuple(arguments, "OOOOOO", &names_object, &files_object, objects, objects + 1,
                          objects + 2, objects + 3))
        return NULL;
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Size count, culprit = 0;
    Span names = hold_bytes(&call, names_object, false);
    Span given = hold_bytes(&call, files_object, false);
    Entry *entries = hold_entries(&call, objects, &count, &scratch);
    FileState *files = scratch_take(&scratch, count, sizeof *files);
    require_memory(&call, files);
    require(&call, holds(given, count, sizeof *files), "each entry needs its file's four numbers");
    for (Size i = 0; !call.failed && i < count; i++) {
        memcpy(files + i, given.at + i * sizeof *files, sizeof *files);
        uint64_t at = files[i].name;
        require(&call, at < (uint64_t)names.size && memchr(names.at + at, 0, names.size - at),
                "a name lies outside the names or lacks its NUL");
    }
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        fault = gather_from_files((const char *)names.at, files, entries, count, &culprit);
        Py_END_ALLOW_THREADS
    }
    if (fault && fault != DIFFERENT)
        raise_errno(&call, fault, (const char *)names.at + files[culprit].name);
    scratch_close(&scratch);
    release(&call);
    return call.failed ? NULL : PyLong_FromSsize_t(fault ? culprit : -1);
}

static PyObject *py_stat_files(PyObject *module, PyObject *arguments) {
    PyObject *objects[3];
    int directory;
    if (!PyArg_ParseTuple(arguments, "iOOO", &directory, objects, objects + 1, objects + 2))
        return NULL;
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Span names = hold_bytes(&call, objects[0], false);
    Span given = hold_bytes(&call, objects[1], false), into = hold_bytes(&call, objects[2], true);
    Size count = given.size / 8;
    require(&call, holds(given, count, 8) && holds(into, count, 24),
            "the target must have three int64 for each file");
    int64_t *starts = scratch_take(&scratch, count, sizeof *starts);
    require_memory(&call, starts);
    for (Size i = 0; !call.failed && i < count; i++) {
        int64_t at = starts[i] = index_at(given, i);
        require(&call, at >= 0 && at < names.size && memchr(names.at + at, 0, names.size - at),
                "a name lies outside the names or lacks its NUL");
    }
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        stat_files(directory, (const char *)names.at, starts, count, (uint8_t *)into.at);
        Py_END_ALLOW_THREADS
    }
    scratch_close(&scratch);
    return finish(&call);
}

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
    release(&call);
    return call.failed ? NULL : PyLong_FromSsize_t(done);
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

static PyObject *py_jpeg_marks(PyObject *module, PyObject *data) {
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Span file = hold_bytes(&call, data, false), marks = {0};
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        marks = mark_jpeg(file, &scratch);
        Py_END_ALLOW_THREADS
    }
    PyObject *result = finish(&call);
    if (marks.at) {
        Py_DECREF(result);
        result = PyBytes_FromStringAndSize((const char *)marks.at, marks.size);
    }
    scratch_close(&scratch);
    return result;
}

static PyObject *py_jpeg_splice(PyObject *module, PyObject *arguments) {
    PyObject *data, *marks_object;
    Py_ssize_t left, top, width, height;
    if (!PyArg_ParseTuple(arguments, "OOnnnn", &data, &marks_object, &left, &top, &width, &height))
        return NULL;
    Call call = {0};
    Scratch scratch;
    scratch_open(&scratch);
    Box box = {left, top, width, height};
    Span file = hold_bytes(&call, data, false), marks = hold_bytes(&call, marks_object, false);
    Span small = {0};
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        small = splice_jpeg(file, marks, &box, &scratch);
        Py_END_ALLOW_THREADS
    }
    PyObject *result = finish(&call);
    if (small.at) {
        Py_DECREF(result);
        result = Py_BuildValue("y#nn", small.at, (Py_ssize_t)small.size, (Py_ssize_t)box.left,
                               (Py_ssize_t)box.top);
    }
    scratch_close(&scratch);
    return result;
}

static PyObject *py_jpeg_packed_size(PyObject *module, PyObject *arguments) {
    PyObject *data;
    Py_ssize_t width, height;
    if (!PyArg_ParseTuple(arguments, "Onn", &data, &width, &height))
        return NULL;
    Call call = {0};
    Span file = hold_bytes(&call, data, false);
    Size size = call.failed ? 0 : packed_jpeg_size(file, width, height);
    release(&call);
    return call.failed ? NULL : PyLong_FromSsize_t(size);
}

static PyObject *py_jpeg_pack(PyObject *module, PyObject *arguments) {
    PyObject *data, *into;
    Py_ssize_t left, top, width, height;
    if (!PyArg_ParseTuple(arguments, "OOnnnn", &data, &into, &left, &top, &width, &height))
        return NULL;
    Call call = {0};
    Span file = hold_bytes(&call, data, false), target = hold_bytes(&call, into, true);
    Size needed = 0;
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        needed = pack_jpeg(file, (Box){left, top, width, height}, (uint8_t *)target.at, target.size);
        Py_END_ALLOW_THREADS
    }
    require(&call, needed >= 0, "the file cannot be packed, or the box or the target does not fit");
    release(&call);
    return call.failed ? NULL : PyLong_FromSsize_t(needed);
}

static PyObject *py_use_avx2(PyObject *module, PyObject *wanted) {
    int truth = PyObject_IsTrue(wanted);
    if (truth < 0)
        return NULL;
#if HAVE_AVX2
    use_avx2 = truth && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
               __builtin_cpu_supports("bmi2");
#endif
    return PyBool_FromLong(use_avx2);
}

static PyMethodDef functions[] = {
    {"gather", py_gather, METH_VARARGS, NULL},
    {"read_files", py_read_files, METH_VARARGS, NULL},
    {"gather_files", py_gather_files, METH_VARARGS, NULL},
    {"stat_files", py_stat_files, METH_VARARGS, NULL},
    {"resize", py_resize, METH_VARARGS, NULL},
    {"resize_batch", py_resize_batch, METH_VARARGS, NULL},
    {"blend_row", py_blend_row, METH_VARARGS, NULL},
    {"cut", py_cut, METH_VARARGS, NULL},
    {"lookup", py_lookup, METH_VARARGS, NULL},
    {"subtract_scale", py_subtract_scale, METH_VARARGS, NULL},
    {"run_instructions", py_run_instructions, METH_VARARGS, NULL},
    {"noise", py_noise, METH_VARARGS, NULL},
    {"uniforms", py_uniforms, METH_VARARGS, NULL},
    {"jpeg_marks", py_jpeg_marks, METH_O, NULL},
    {"jpeg_splice", py_jpeg_splice, METH_VARARGS, NULL},
    {"jpeg_packed_size", py_jpeg_packed_size, METH_VARARGS, NULL},
    {"jpeg_pack", py_jpeg_pack, METH_VARARGS, NULL},
    {"use_avx2", py_use_avx2, METH_O,
     "Turn AVX2 on or off, while no other call runs. Returns whether it is on."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "dataserver.native._native",
    .m_doc = "The C behind dataserver.native, which documents these functions.",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }

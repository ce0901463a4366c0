/* The functions that Python calls to read files. */
#include "arguments.h"

#include <errno.h>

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

static void require_name(Call *call, Span names, int64_t at) {
    require(call, at >= 0 && at < names.size && memchr(names.at + at, 0, names.size - at),
            "a name lies outside the names or lacks its NUL");
}

/* Returns the number of the entry whose file has changed, or -1. Any other fault is raised. */
static PyObject *finish_reading(Call *call, Scratch *scratch, int fault, Size culprit,
                                const uint8_t *path) {
    if (fault && fault != DIFFERENT)
        raise_errno(call, fault, (const char *)path);
    scratch_close(scratch);
    return finish_with(call, fault ? culprit : -1);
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
    for (Size i = 0; !call.failed && i < count; i++)
        require_name(&call, names, entries[i].place);
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        fault = read_whole_files(directory, (const char *)names.at, entries, times, count,
                                 &culprit);
        Py_END_ALLOW_THREADS
    }
    return finish_reading(&call, &scratch, fault, culprit,
                          fault ? names.at + entries[culprit].place : NULL);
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
        require_name(&call, names, (int64_t)files[i].name);
    }
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        fault = gather_from_files((const char *)names.at, files, entries, count, &culprit);
        Py_END_ALLOW_THREADS
    }
    return finish_reading(&call, &scratch, fault, culprit,
                          fault ? names.at + files[culprit].name : NULL);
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
        starts[i] = index_at(given, i);
        require_name(&call, names, starts[i]);
    }
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        stat_files(directory, (const char *)names.at, starts, count, (uint8_t *)into.at);
        Py_END_ALLOW_THREADS
    }
    scratch_close(&scratch);
    return finish(&call);
}

PyMethodDef reading_functions[] = {
    {"gather", py_gather, METH_VARARGS, NULL},
    {"read_files", py_read_files, METH_VARARGS, NULL},
    {"gather_files", py_gather_files, METH_VARARGS, NULL},
    {"stat_files", py_stat_files, METH_VARARGS, NULL},
    {0},
};

/* The functions that Python calls to index, cut and pack JPEGs. */
#include "arguments.h"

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
        /* A "#" format fails on Python 3.11 and 3.12 if a later version's headers compiled it. */
        result = Py_BuildValue("Nnn", PyBytes_FromStringAndSize((const char *)small.at, small.size),
                               (Py_ssize_t)box.left, (Py_ssize_t)box.top);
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
    return finish_with(&call, size);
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
    return finish_with(&call, needed);
}

PyMethodDef jpeg_functions[] = {
    {"jpeg_marks", py_jpeg_marks, METH_O, NULL},
    {"jpeg_splice", py_jpeg_splice, METH_VARARGS, NULL},
    {"jpeg_packed_size", py_jpeg_packed_size, METH_VARARGS, NULL},
    {"jpeg_pack", py_jpeg_pack, METH_VARARGS, NULL},
    {0},
};

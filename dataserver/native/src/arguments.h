/* Takes hold of a Python call's buffers, and checks them. Include it before any other header. */
#ifndef DATASERVER_ARGUMENTS_H
#define DATASERVER_ARGUMENTS_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "native.h"

extern PyMethodDef reading_functions[], pixel_functions[], jpeg_functions[], audio_functions[];

/* One call's buffers and memory. After a failure, with its exception set, the helpers below do
 * nothing, so a function asks for all that it needs and then looks at `failed` once. */
typedef struct {
    Py_buffer views[6];
    int held;
    bool failed;
} Call;

static inline bool require(Call *call, bool condition, const char *message) {
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, message);
        call->failed = true;
    }
    return !call->failed;
}

static inline void require_memory(Call *call, bool enough) {
    if (!call->failed && !enough) {
        PyErr_NoMemory();
        call->failed = true;
    }
}

static inline void release(Call *call) {
    while (call->held)
        PyBuffer_Release(&call->views[--call->held]);
}

static inline PyObject *finish(Call *call) {
    release(call);
    return call->failed ? NULL : Py_NewRef(Py_None);
}

static inline PyObject *finish_with(Call *call, Size number) {
    release(call);
    return call->failed ? NULL : PyLong_FromSsize_t(number);
}

static inline const Py_buffer *hold(Call *call, PyObject *object, bool writable) {
    Py_buffer *view = &call->views[call->held];
    if (call->failed || PyObject_GetBuffer(object, view, PyBUF_STRIDES)) {
        call->failed = true;
        return NULL;
    }
    call->held++;
    return require(call, !writable || !view->readonly, "the target is read-only") ? view : NULL;
}

static inline Span hold_bytes(Call *call, PyObject *object, bool writable) {
    const Py_buffer *view = hold(call, object, writable);
    if (!view || !require(call, PyBuffer_IsContiguous(view, 'C'), "a buffer is not contiguous"))
        return (Span){0};
    return (Span){view->buf, view->len};
}

/* An array of three dimensions is a batch of one. */
static inline Batch hold_batch(Call *call, PyObject *object, int dimensions, bool writable) {
    const Py_buffer *view = hold(call, object, writable);
    if (!view || !require(call, view->ndim == dimensions && view->strides,
                          "an array has the wrong number of dimensions"))
        return (Batch){0};
    Size shape[4] = {1}, strides[4] = {0};
    for (int from = 0, to = 4 - dimensions; to < 4; from++, to++) {
        shape[to] = view->shape[from];
        /* An axis of one item may come with any stride; this one suits the fast paths. */
        strides[to] = shape[to] == 1 && to ? view->itemsize : view->strides[from];
    }
    Image first = {view->buf, shape[1], shape[2], shape[3], strides[1], strides[2], strides[3]};
    return (Batch){first, shape[0], strides[0], view->itemsize};
}

static inline bool is_empty(const Batch *batch) {
    const Image *image = &batch->first;
    return !batch->count || !image->height || !image->width || !image->channels || !batch->item;
}

static inline void require_same_shape(Call *call, const Batch *a, const Batch *b) {
    require(call,
            a->count == b->count && a->first.height == b->first.height &&
                a->first.width == b->first.width && a->first.channels == b->first.channels,
            "the arrays differ in shape");
}

static inline bool holds(Span span, Size count, Size item) {
    return item > 0 && span.size % item == 0 && span.size / item == count;
}

static inline int64_t index_at(Span indices, Size i) {
    int64_t value;
    memcpy(&value, indices.at + i * sizeof value, sizeof value);
    return value;
}

#endif

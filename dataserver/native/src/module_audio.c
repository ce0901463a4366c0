/* The function that Python calls to resample audio. */
#include "arguments.h"

static PyObject *py_polyphase(PyObject *module, PyObject *arguments) {
    PyObject *objects[3];
    int up, down, phase;
    if (!PyArg_ParseTuple(arguments, "OOOiii", objects, objects + 1, objects + 2, &up, &down,
                          &phase))
        return NULL;
    Call call = {0};
    Span source = hold_bytes(&call, objects[0], false);
    Span weights = hold_bytes(&call, objects[1], false);
    Span target = hold_bytes(&call, objects[2], true);
    Size count = target.size / 4, taps = up > 0 ? weights.size / 4 / up : 0;
    require(&call, taps && taps % POLYPHASE_LANES == 0 && down > 0 && phase >= 0 && phase < up,
            "the filter is not valid");
    if (!call.failed && count) {
        bool fits = count <= INT64_MAX / 2 / down &&
                    (phase + (count - 1) * down) / up + taps <= source.size / 4;
        require(&call, fits, "the source is too short");
    }
    if (!call.failed) {
        Polyphase job = {source.at, weights.at, (uint8_t *)target.at, count, taps, up, down, phase};
        Py_BEGIN_ALLOW_THREADS
        polyphase(&job);
        Py_END_ALLOW_THREADS
    }
    return finish(&call);
}

PyMethodDef audio_functions[] = {
    {"polyphase", py_polyphase, METH_VARARGS, NULL},
    {0},
};

/* The extension's module. Its functions are in module_*.c, and each checks every shape and bound
 * before it releases the GIL. */
#include "arguments.h"

bool use_avx2;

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
    {"use_avx2", py_use_avx2, METH_O,
     "Turn AVX2 on or off, while no other call runs. Returns whether it is on."},
    {0},
};

static int add_functions(PyObject *module) {
    bool failed = PyModule_AddFunctions(module, reading_functions) ||
                  PyModule_AddFunctions(module, pixel_functions) ||
                  PyModule_AddFunctions(module, jpeg_functions) ||
                  PyModule_AddFunctions(module, audio_functions);
    return failed ? -1 : 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_functions}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "dataserver.native._native",
    .m_doc = "The C behind dataserver.native, which documents these functions.",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }

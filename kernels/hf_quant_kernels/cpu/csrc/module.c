/* The Python binding. It uses the stable ABI and no torch header, so one build serves every release of both. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "problem.h"

static const Path *paths[MOST_PATHS];
static int path_count;

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyTuple_New(path_count);
    for (int i = 0; names && i < path_count; i++) {
        PyObject *name = PyUnicode_FromString(paths[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

/* The arguments: first those that change with each input, then a layer's pointers, then its settings. */
enum {
    X, OUT, TOKENS, SLOTS, THREADS,
    CODES, SCALES, ZEROS, INPUT_SCALES, BIAS, IDS,
    EXPERTS, N, K, BITS, GROUP, ZERO_KIND, FP8, ROUNDS, DTYPE, SCALE_DTYPE, PATH,
    ARGUMENTS
};

static PyObject *matmul(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    void *at[ARGUMENTS];
    int64_t v[ARGUMENTS];
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "matmul takes %d arguments", ARGUMENTS);
    int negative = 0;
    for (int i = 0; i < ARGUMENTS; i++) {
        if (i <= OUT || (i >= CODES && i <= IDS))
            at[i] = PyLong_AsVoidPtr(args[i]);
        else
            negative |= (v[i] = PyLong_AsLongLong(args[i])) < 0;
    }
    if (PyErr_Occurred()) return NULL;
    if (negative || v[BITS] < 1 || v[BITS] > 8 || !v[GROUP] || v[GROUP] % BLOCK || !v[K] || v[K] % BLOCK ||
        (v[FP8] ? v[BITS] != 8 : v[K] % v[GROUP]) || (v[ROUNDS] && !v[FP8] && (v[BITS] != 8 || v[GROUP] != v[K])) ||
        (at[INPUT_SCALES] && v[SLOTS] != 1) ||
        v[ZERO_KIND] > ZEROS_FLOAT || v[DTYPE] > BF16 || v[SCALE_DTYPE] > BF16 || !v[THREADS] || v[PATH] >= path_count)
        return PyErr_Format(PyExc_ValueError, "the CPU kernel cannot run %lld bits in groups of %lld on a width of %lld",
                            (long long)v[BITS], (long long)v[GROUP], (long long)v[K]);
    /* Tensor subclasses without storage report a null pointer. */
    if (v[TOKENS] && v[SLOTS] && v[N] && !(at[X] && at[CODES] && at[SCALES] && at[OUT] && (at[ZEROS] || !v[ZERO_KIND])))
        return PyErr_Format(PyExc_ValueError, "the CPU kernel was given a tensor without storage");
    Problem problem = {at[X], at[CODES], at[SCALES], at[ZEROS], at[INPUT_SCALES], at[BIAS], at[IDS], at[OUT],
                       v[TOKENS], v[SLOTS], v[EXPERTS], v[N], v[K], v[BITS], v[GROUP],
                       (Zeros)v[ZERO_KIND], v[FP8] != 0, v[ROUNDS] != 0, (Dtype)v[DTYPE], (Dtype)v[SCALE_DTYPE]};
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = hfq_matmul(&problem, paths[v[PATH]], (int)v[THREADS]);
    Py_END_ALLOW_THREADS
    if (status) return PyErr_NoMemory();
    /* Not Py_RETURN_NONE: newer headers drop its increment, which older interpreters need. */
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The code paths that this processor runs, fastest first."},
    {"matmul", (PyCFunction)(void (*)(void))matmul, METH_FASTCALL, "Takes raw pointers: call it through CpuKernel."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    path_count = hfq_supported_paths(paths);
    return PyModule_Create(&definition);
}

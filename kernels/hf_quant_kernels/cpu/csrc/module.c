/* The Python binding. It uses the stable ABI and no torch header, so one build serves every release of both. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdlib.h>

#include "program.h"
#include "scalar.h"
#include "sweep.h"
#include "tile_sweep.h"

static const Isa *isas[MOST_ISAS];
static int isa_count;

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyTuple_New(isa_count);
    for (int i = 0; names && i < isa_count; i++) {
        PyObject *name = PyUnicode_FromString(isas[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *use_threads(PyObject *module, PyObject *address) {
    (void)module;
    uintptr_t function = (uintptr_t)PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    hfq_parallel_for = (ParallelFor *)function;
    return Py_NewRef(Py_None);
}

static PyObject *count_threads(PyObject *module, PyObject *most) {
    (void)module;
    long asked = PyLong_AsLong(most);
    if (asked < 1) return PyErr_Format(PyExc_ValueError, "a number of threads is a positive integer");
    return PyLong_FromLong(hfq_count_threads((int)smaller(asked, MOST_THREADS)));
}

static PyObject *known_prefetch(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    int hint = hfq_known_prefetch();
    return hint < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(hint);
}

static PyObject *use_prefetch(PyObject *module, PyObject *given) {
    (void)module;
    long hint = PyLong_AsLong(given);
    if (hint < 0 || hint >= PREFETCH_HINTS) return PyErr_Format(PyExc_ValueError, "there is no such prefetch hint");
    __atomic_store_n(&hfq_prefetch, (int)hint, __ATOMIC_RELAXED);
    return Py_NewRef(Py_None);
}

/* The arguments: first those that change with each input, then a layer's own, and last its weight's words. */
enum { X, OUT, TOKENS, SLOTS, THREADS, INPUT_SCALES, BIAS, IDS, DTYPE, ISA, WEIGHT, ARGUMENTS = WEIGHT + WEIGHT_WORDS };

static int has_sound_grid(const int64_t *w) {
    if (!w[K] || w[K] % BLOCK || !w[GROUP]) return 0;
    if (w[ROTATION] && (w[ROTATION] < 2 || w[ROTATION] & (w[ROTATION] - 1) || w[K] % w[ROTATION])) return 0;
    switch (w[NUMBER]) {
    case NUMBER_INT:
        return w[BITS] >= 1 && w[BITS] <= 8 && w[GROUP] % BLOCK == 0 && w[K] % w[GROUP] == 0 &&
               (!w[ROUNDS] || (w[BITS] == 8 && w[GROUP] == w[K]));
    case NUMBER_FP8:
        return w[BITS] == 8 && w[GROUP] % BLOCK == 0;
    case NUMBER_NVFP4:
    case NUMBER_MXFP4:
        return w[BITS] == 4 && w[GROUP] == (w[NUMBER] == NUMBER_MXFP4 ? BLOCK : FP4_GROUP) && !w[ROUNDS] && w[ZERO_KIND] == ZEROS_NONE;
    case NUMBER_TRELLIS:
        return w[BITS] >= 2 && w[BITS] <= 4 && w[N] % TILE == 0 && w[ROTATION] == TILE && w[GROUP] == w[K] && !w[ROUNDS];
    default:
        return 0;
    }
}

static PyObject *matmul(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    int64_t v[ARGUMENTS], *w = v + WEIGHT;
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "matmul takes %d arguments", ARGUMENTS);
    int negative = 0;
    for (int i = 0; i < ARGUMENTS; i++) negative |= (v[i] = PyLong_AsLongLong(args[i])) < 0;
    if (PyErr_Occurred()) return NULL;
    if (negative || !has_sound_grid(w) || ((v[INPUT_SCALES] || w[ORDER] || w[COLUMN_SCALES]) && v[SLOTS] != 1) ||
        w[ZERO_KIND] > ZEROS_FLOAT || v[DTYPE] > BF16 || w[SCALE_DTYPE] > BF16 || !v[THREADS] || v[ISA] >= isa_count)
        return PyErr_Format(PyExc_ValueError, "the CPU kernel cannot run %lld bits in groups of %lld on a width of %lld",
                            (long long)w[BITS], (long long)w[GROUP], (long long)w[K]);
    /* Tensor subclasses without storage report a null pointer. */
    if (v[TOKENS] && v[SLOTS] && w[N] &&
        !(v[X] && w[CODES] && w[SCALES] && v[OUT] && (w[ZEROS] || !(w[ZERO_KIND] || w[NUMBER] >= NUMBER_NVFP4))))
        return PyErr_Format(PyExc_ValueError, "the CPU kernel was given a tensor without storage");
    Problem problem = problem_for(w);
    problem.x = (void *)(uintptr_t)v[X], problem.out = (void *)(uintptr_t)v[OUT], problem.bias = (void *)(uintptr_t)v[BIAS];
    problem.ids = (void *)(uintptr_t)v[IDS], problem.input_scales = (void *)(uintptr_t)v[INPUT_SCALES];
    problem.tokens = v[TOKENS], problem.slots = v[SLOTS], problem.dtype = (Dtype)v[DTYPE];
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = hfq_matmul(&problem, 1, isas[v[ISA]], (int)v[THREADS], NULL);
    Py_END_ALLOW_THREADS
    if (status) return PyErr_NoMemory();
    /* Not Py_RETURN_NONE: newer headers drop its increment, which older interpreters need. */
    return Py_NewRef(Py_None);
}

/* Reads a tuple of at most `most` addresses or other integers. Returns its length, or -1 with an exception. */
static Py_ssize_t read_integers(PyObject *tuple, int64_t *to, Py_ssize_t most) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count > most) PyErr_SetString(PyExc_ValueError, "too many values for the CPU kernel");
    for (Py_ssize_t i = 0; i < count && i < most; i++) to[i] = (int64_t)PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? -1 : count;
}

/* sweep(words), with the fields of a Sweep in their order, and then the number of threads. */
static PyObject *sweep(PyObject *module, PyObject *words) {
    (void)module;
    enum { POINTERS = 5, WORDS = POINTERS + 5 };
    int64_t v[WORDS] = {0};
    if (read_integers(words, v, WORDS) < 0) return NULL;
    float *at[POINTERS];
    int is_sound = v[POINTERS] <= MOST_COLUMNS;
    for (int i = 0; i < WORDS; i++) is_sound &= v[i] > 0;
    if (!is_sound) return PyErr_Format(PyExc_ValueError, "bad settings for a sweep");
    for (int i = 0; i < POINTERS; i++) at[i] = (float *)(uintptr_t)v[i];
    Sweep problem = {at[0], at[1], at[2], at[3], at[4], v[5], v[6], v[7], v[8]};
    Py_BEGIN_ALLOW_THREADS
    hfq_sweep(&problem, (int)v[WORDS - 1]);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

/* grid_errors(words), with the fields of a GridTrial in their order, and then the number of threads. */
static PyObject *grid_errors(PyObject *module, PyObject *words) {
    (void)module;
    enum { POINTERS = 5, GRIDS = POINTERS, GROUPS, GROUP_SIZE, ROWS, LARGEST_CODE, THREAD_COUNT, WORDS };
    int64_t v[WORDS] = {0};
    if (read_integers(words, v, WORDS) < 0) return NULL;
    float *at[POINTERS];
    int is_sound = v[GROUP_SIZE] <= MOST_COLUMNS;
    for (int i = 0; i < WORDS; i++) is_sound &= v[i] > 0;
    if (!is_sound) return PyErr_Format(PyExc_ValueError, "bad settings for a trial of grids");
    for (int i = 0; i < POINTERS; i++) at[i] = (float *)(uintptr_t)v[i];
    GridTrial problem = {at[0], at[1], at[2], at[3], at[4], v[GRIDS], v[GROUPS], v[GROUP_SIZE], v[ROWS], v[LARGEST_CODE]};
    Py_BEGIN_ALLOW_THREADS
    hfq_grid_errors(&problem, (int)v[THREAD_COUNT]);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

/* sweep_tiles(words), with the fields of a TileSweep in their order, and then the instruction set and the number of threads. */
static PyObject *sweep_tiles(PyObject *module, PyObject *words) {
    (void)module;
    enum { TARGETS, WEIGHTS, LDL, TILE_SCALES, BOOK, WORDS_OUT, ROWS, LDL_STRIDE, WIDTH, WHICH_ISA, THREAD_COUNT, WORDS };
    int64_t v[WORDS] = {0};
    if (read_integers(words, v, WORDS) < 0) return NULL;
    int is_sound = v[ROWS] % TILE == 0 && v[WIDTH] >= 2 && v[WIDTH] <= 4 && v[WHICH_ISA] >= 0 && v[WHICH_ISA] < isa_count;
    for (int i = 0; i < WORDS; i++) is_sound &= v[i] > 0 || i == WHICH_ISA;
    if (!is_sound) return PyErr_Format(PyExc_ValueError, "bad settings for a sweep");
    void *at[ROWS];
    for (int i = 0; i < ROWS; i++) at[i] = (void *)(uintptr_t)v[i];
    TileSweep problem = {at[TARGETS], at[WEIGHTS], at[LDL], at[TILE_SCALES], at[BOOK], at[WORDS_OUT], v[ROWS], v[LDL_STRIDE], v[WIDTH]};
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = hfq_sweep_tiles(&problem, isas[v[WHICH_ISA]], (int)smaller(v[THREAD_COUNT], MOST_THREADS));
    Py_END_ALLOW_THREADS
    return status ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static View view_of(const int64_t *v) { return (View){(char *)(uintptr_t)v[0], (Dtype)v[1], {v[2], v[3], v[4], v[5]}}; }

static int are_below(int64_t limit, const int64_t *slots, int64_t count) {
    int all = 1;
    for (int64_t i = 0; slots && i < count; i++) all &= slots[i] >= 0 && slots[i] < limit;
    return all;
}

/* A Past's words are its views, and then these. */
enum { VIEW = 2 + DIMS, LENGTH = 4 * VIEW, EMPTY, READ_SLOTS, WRITE_SLOTS, WRITE_COUNT, SLOT_COUNT, KEY_SCALE, VALUE_SCALE, PAST };

/* From (words, bases, memory_bytes, pasts). Returns 0 with an exception. */
static int read_call(PyObject *given, Call *call) {
    int64_t addresses[MOST_BASES] = {0}, v[MOST_PASTS * PAST];
    if (PyTuple_Size(given) != 4) return PyErr_Format(PyExc_TypeError, "a call is a tuple of 4") != NULL;
    Py_ssize_t count = 0, bytes;
    char *words;
    if (PyBytes_AsStringAndSize(PyTuple_GetItem(given, 0), &words, &bytes) < 0 ||
        read_integers(PyTuple_GetItem(given, 1), addresses, MOST_BASES) < 0 ||
        (count = read_integers(PyTuple_GetItem(given, 3), v, MOST_PASTS * PAST)) < 0)
        return 0;
    if ((call->memory_bytes = PyLong_AsLongLong(PyTuple_GetItem(given, 2))) < 0 || count % PAST)
        return PyErr_Format(PyExc_ValueError, "bad settings for a run") != NULL;
    call->words = (const int64_t *)words, call->end = call->words + bytes / 8;
    for (int i = 0; i < MOST_BASES; i++) call->bases[i] = (char *)(uintptr_t)addresses[i];
    for (Py_ssize_t i = 0; i < count / PAST; i++) {
        const int64_t *w = v + i * PAST;
        Past past = {view_of(w), view_of(w + VIEW), view_of(w + 2 * VIEW), view_of(w + 3 * VIEW), w[LENGTH], w[EMPTY]};
        past.read_slots = (void *)(uintptr_t)w[READ_SLOTS], past.write_slots = (void *)(uintptr_t)w[WRITE_SLOTS];
        past.key_scale = float_of((uint32_t)w[KEY_SCALE]), past.value_scale = float_of((uint32_t)w[VALUE_SCALE]);
        if (!are_below(w[SLOT_COUNT], past.read_slots, past.length) || !are_below(w[SLOT_COUNT], past.write_slots, w[WRITE_COUNT]))
            return PyErr_Format(PyExc_ValueError, "an index is outside the paged cache") != NULL;
        if (!past.keys.start || !past.values.start || past.length < 1 || past.empty >= past.length) /* an empty tensor has no address */
            return PyErr_Format(PyExc_ValueError, "the cache holds nothing to attend to") != NULL;
        call->pasts[i] = past;
    }
    return 1;
}

/* run(calls, threads, isa), with a tuple of what read_call() takes. */
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    if (given != 3) return PyErr_Format(PyExc_TypeError, "run takes 3 arguments");
    Py_ssize_t count = PyTuple_Size(args[0]);
    long long threads = PyLong_AsLongLong(args[1]), isa = PyLong_AsLongLong(args[2]);
    if (count < 1 || threads < 1 || isa < 0 || isa >= isa_count) return PyErr_Format(PyExc_ValueError, "bad settings for a run");
    Call *calls = malloc((size_t)count * sizeof *calls);
    if (!calls) return PyErr_NoMemory();
    int is_sound = 1, status = 0;
    for (Py_ssize_t i = 0; is_sound && i < count; i++) is_sound = read_call(PyTuple_GetItem(args[0], i), calls + i);
    if (is_sound) {
        Py_BEGIN_ALLOW_THREADS
        status = hfq_run(calls, count, isas[isa], (int)smaller(threads, MOST_THREADS));
        Py_END_ALLOW_THREADS
    }
    free(calls);
    return !is_sound ? NULL : status ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

typedef struct {
    const uint64_t *next, *end;
} Ids;

static int comes_next(Ids *ids, const PyObject *object) { return ids->next < ids->end && *ids->next++ == (uintptr_t)object; }

/* unchanged(containers, ids). The bytes `ids` have the 64-bit id of each dict's keys and values, of each list's items, or for
 * a pair of a dict and a key of the value if there is one, and then of Ellipsis.
 * Python would touch every object to compare it, and after a matmul none is in the cache. */
static PyObject *unchanged(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    if (given != 2) return PyErr_Format(PyExc_TypeError, "unchanged takes 2 arguments");
    char *start;
    Py_ssize_t bytes, count = PyTuple_Size(args[0]);
    if (count < 0 || PyBytes_AsStringAndSize(args[1], &start, &bytes) < 0) return NULL;
    Ids ids = {(const uint64_t *)start, (const uint64_t *)start + bytes / 8};
    for (Py_ssize_t i = 0; i < count; i++) __builtin_prefetch(PyTuple_GetItem(args[0], i));
    int same = 1;
    for (Py_ssize_t i = 0; same && i < count; i++) {
        PyObject *container = PyTuple_GetItem(args[0], i), *key, *value;
        Py_ssize_t place = 0;
        if (PyDict_Check(container))
            while (same && PyDict_Next(container, &place, &key, &value)) same = comes_next(&ids, key) && comes_next(&ids, value);
        else if (PyTuple_Check(container)) {
            PyObject *space = PyTuple_GetItem(container, 0), *name = PyTuple_GetItem(container, 1);
            if (space && name && (value = PyDict_GetItem(space, name))) same = comes_next(&ids, value);
        } else
            while (same && place < PyList_Size(container)) same = comes_next(&ids, PyList_GetItem(container, place++));
        same = same && comes_next(&ids, Py_Ellipsis);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this processor runs, fastest first."},
    {"use_threads", use_threads, METH_O, "Takes the address of torch_parallel_for."},
    {"count_threads", count_threads, METH_O, "How many threads take part, when so many are asked for."},
    {"known_prefetch", known_prefetch, METH_NOARGS, "The best prefetch hint for this processor, or None if it must be measured."},
    {"use_prefetch", use_prefetch, METH_O, "Takes one of the PREFETCH constants."},
    {"matmul", (PyCFunction)(void (*)(void))matmul, METH_FASTCALL, "Takes raw pointers: call it through CpuKernel."},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "Takes raw pointers: call it through Program."},
    {"sweep", sweep, METH_O, "Takes raw pointers: call it through round_block."},
    {"grid_errors", grid_errors, METH_O, "Takes raw pointers: call it through grid_errors."},
    {"sweep_tiles", sweep_tiles, METH_O, "Takes raw pointers: call it through round_tiles."},
    {"unchanged", (PyCFunction)(void (*)(void))unchanged, METH_FASTCALL, "Whether dicts and lists still hold the same objects."},
    {NULL, NULL, 0, NULL},
};

// clang-format off
#define NAMED(name) {#name, name},
#define NAMED_OP(name) {"OP_" #name, name},
static const struct { const char *name; int value; } constants[] = {
    FOR_EACH_OP(NAMED_OP) NAMED(ZEROS_NONE) NAMED(ZEROS_INT) NAMED(ZEROS_FLOAT) NAMED(NUMBER_INT) NAMED(NUMBER_FP8)
    NAMED(NUMBER_NVFP4) NAMED(NUMBER_MXFP4) NAMED(NUMBER_TRELLIS)
    NAMED(F32) NAMED(F16) NAMED(BF16) NAMED(BLOCK) NAMED(DIMS) NAMED(MOST_JOINED) NAMED(MOST_HEAD_SIZE) NAMED(MOST_BASES)
    NAMED(SEARCH_UNIT) NAMED(I64) NAMED(BOOL8) NAMED(E4M3) NAMED(PREFETCH_L1) NAMED(PREFETCH_L2) NAMED(PREFETCH_ONCE)};
// clang-format on

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    isa_count = hfq_supported_isas(isas);
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) Py_CLEAR(module);
    return module;
}

/* The Python entry point. It takes addresses and strides, not tensors, so one build serves every torch release.
 * cpu.py is the only caller, and everything it passes has been checked. */
#include <Python.h>
#include <dlfcn.h>

#include "job.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* Below this many elements a thread, waking it costs more than it saves. */
#define GRAIN 32768

/* The build for float32 arithmetic, and a wider one for rows that are whole vectors of 16 pairs. */
static worker *work_single = work_float, *work_wide = NULL;

/* The OpenMP runtime that torch has loaded. Linking one would start a second pool of threads if it were another's, as
 * Clang's is. The runtimes of GCC, LLVM and Intel all export these names. */
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread)(void), (*threads)(void);
} openmp;

static int64_t integer_at(PyObject *tuple, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsLongLong(item) : -1;
}

static void *address_at(PyObject *tuple, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsVoidPtr(item) : NULL;
}

static int64_t bytes_of(enum dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }

static bool refuse(const char *why) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, why);
    return false;
}

/* (shape, output address, output strides, input address or None, input strides) */
static bool parse_operand(PyObject *tuple, struct job *job, int64_t seq_axis, struct operand *x) {
    if (PyTuple_Size(tuple) != 5) return refuse("an operand has five items");
    PyObject *shape = PyTuple_GetItem(tuple, 0), *out_strides = PyTuple_GetItem(tuple, 2);
    PyObject *in_strides = PyTuple_GetItem(tuple, 4);
    const bool has_input = PyTuple_GetItem(tuple, 3) != Py_None;
    const Py_ssize_t dims = PyTuple_Size(shape);
    if (dims < 2 || dims > MAX_DIMS) return refuse("the cpu backend takes tensors of 2 to 64 dimensions");

    const int64_t bytes = bytes_of(job->dtype);
    const int64_t out_bytes = job->queries && bytes < 4 ? 4 : bytes; /* scores are at least float32 */
    const int64_t row_axis = job->rows == 1 ? -1 : seq_axis == 0 ? 1 : 0;
    x->out = address_at(tuple, 1), x->in = has_input ? address_at(tuple, 3) : NULL;
    x->row = x->position = x->inner = (struct axis){1, 0, 0};
    x->outer_dims = 0, x->outer_size = 1;
    for (Py_ssize_t d = 0; d < dims - 1; d++) {
        struct axis axis = {integer_at(shape, d), 0, 0};
        if (axis.size > 1)
            axis.in = integer_at(in_strides, d) * bytes, axis.out = integer_at(out_strides, d) * out_bytes;
        if (d == seq_axis) x->position = axis;
        else if (d == row_axis) x->row = axis;
        else if (x->inner.size == 1) x->inner = axis;
        else if (axis.size != 1) {
            const bool shorter = axis.out < x->inner.out;
            x->outer[x->outer_dims] = shorter ? x->inner : axis;
            x->outer_size *= x->outer[x->outer_dims++].size;
            if (shorter) x->inner = axis;
        }
    }
    job->length = x->position.size, job->width = integer_at(shape, dims - 1);
    if (!x->out || (has_input && !x->in)) return refuse("a tensor has no memory; its storage may have been freed");
    return true;
}

/* (turns, their shape, positions or None, their rows, fractional, offset) or (cos, sin, their shape) */
static bool parse_angles(PyObject *tuple, struct job *job) {
    job->turns = job->positions = job->cos = job->sin = NULL;
    job->turns_per_row = job->fractional = false;
    if (PyTuple_Size(tuple) == 3) {
        PyObject *shape = PyTuple_GetItem(tuple, 2);
        job->cos = address_at(tuple, 0), job->sin = address_at(tuple, 1);
        job->rows = integer_at(shape, 0), job->pairs = integer_at(shape, 2);
        job->positions_per_row = job->rows > 1;
        return (job->cos && job->sin) || refuse("cos or sin has no memory");
    }
    if (PyTuple_Size(tuple) != 6) return refuse("angles have three or six items");
    PyObject *shape = PyTuple_GetItem(tuple, 1);
    const bool has_positions = PyTuple_GetItem(tuple, 2) != Py_None;
    job->turns = address_at(tuple, 0), job->positions = has_positions ? address_at(tuple, 2) : NULL;
    job->turns_per_row = integer_at(shape, 0) > 1, job->axes = integer_at(shape, 2), job->pairs = integer_at(shape, 3);
    job->rows = integer_at(tuple, 3), job->positions_per_row = job->rows > 1;
    job->fractional = integer_at(tuple, 4), job->offset = integer_at(tuple, 5);
    return ((job->turns || !job->pairs) && has_positions == !!job->positions) || refuse("positions have no memory");
}

struct team {
    worker *work;
    const struct job *job;
    bool failed;
};

static void do_share(void *argument) {
    struct team *team = argument;
    if (!team->work(team->job, openmp.thread(), openmp.threads())) __atomic_store_n(&team->failed, true, __ATOMIC_RELAXED);
}

static bool share_out(const struct job *job, int threads) {
    worker *work = job->dtype == FLOAT64 ? work_double : work_wide && job->pairs % 16 == 0 ? work_wide : work_single;
    /* One thread never enters OpenMP, whose pool does not survive a fork; DataLoader workers ask for one. */
    if (threads <= 1 || !openmp.parallel) return work(job, 0, 1);
    struct team team = {work, job, false};
    openmp.parallel(do_share, &team, (unsigned)threads, 0);
    return !team.failed;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 11 || count > 12) return refuse("run takes eleven or twelve arguments"), NULL;
    struct job job;
    job.rotation = args[0] == Py_True;
    job.dtype = (enum dtype)PyLong_AsLong(args[1]), job.layout = (enum layout)PyLong_AsLong(args[2]);
    const int64_t seq_axis = PyLong_AsLong(args[3]), threads = PyLong_AsLong(args[4]);
    job.cos_gain = PyFloat_AsDouble(args[5]), job.sin_gain = PyFloat_AsDouble(args[6]);
    job.input_scale = PyFloat_AsDouble(args[7]);
    if (!parse_angles(args[8], &job)) return NULL;
    job.queries = args[9] == Py_None ? NULL : address_at(args[9], 0);
    job.group = args[9] == Py_None ? 0 : integer_at(args[9], 1);

    int64_t elements = 0;
    for (job.count = 0; job.count < count - 10; job.count++) {
        struct operand *x = job.operands + job.count;
        if (!parse_operand(args[10 + job.count], &job, seq_axis, x)) return NULL;
        elements += job.rows * x->outer_size * x->inner.size * job.length * job.width;
    }
    if (PyErr_Occurred()) return NULL;
    job.bytes = elements * bytes_of(job.dtype);

    /* A small job keeps the GIL: winning it back from a busy thread takes far longer than the job. */
    PyThreadState *state = elements >= GRAIN ? PyEval_SaveThread() : NULL;
    const bool done = share_out(&job, (int)(elements / GRAIN < threads ? elements / GRAIN : threads));
    if (state) PyEval_RestoreThread(state);
    if (!done) return PyErr_NoMemory();
    return Py_BuildValue("");
}

/* Choose the builds for this processor, and name the widest. */
static const char *choose_builds(void) {
    const char *portable = getenv("POSENC_PORTABLE");
    if (portable && *portable == '1') return "portable";
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__get_cpuid(1, &a, &b, &c, &d) ||
        !(c & bit_F16C))
        return "portable";
    work_single = work_avx2;
#ifdef HAS_AVX512_BUILD
    /* Every processor with AVX512-BF16 has DQ, BW and VL too. The test for F covers the operating system. */
    if (__builtin_cpu_supports("avx512f") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVX512BF16) {
        work_wide = work_avx512;
        return "avx512";
    }
#endif
    return "avx2";
#else
    return "portable";
#endif
}

static bool find_openmp(void) {
    *(void **)&openmp.thread = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    *(void **)&openmp.threads = dlsym(RTLD_DEFAULT, "omp_get_num_threads");
    if (openmp.thread && openmp.threads) *(void **)&openmp.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return openmp.parallel;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "Run one kernel; _kernels.pyi names the arguments."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "simd", choose_builds()) < 0 ||
                   PyModule_AddIntConstant(module, "openmp", find_openmp()) < 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* a call shares nothing with another */
#endif
    return module;
}

/* A worker reaches all over a large heap, and waits for memory. These two shorten the wait, and
   change nothing else. */

#include <Python.h>

#ifdef __linux__
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, ARENA = HUGE_PAGE / 2 };

static PyObjectArenaAllocator ordinary; /* mmap, whose munmap frees ours too */
static char *other_half;

#ifdef __GLIBC__
#include <malloc.h>

/* Larger objects are malloc's. Left alone, it would hand the room of each pack and save back to
   the kernel, and fault it in again for the next. */
static void tune_malloc(void) {
    static char *start;
    if (!start) {
        start = (char *)((uintptr_t)sbrk(0) / HUGE_PAGE * HUGE_PAGE + HUGE_PAGE);
        mallopt(M_TOP_PAD, 6 * HUGE_PAGE);
        mallopt(M_MMAP_THRESHOLD, 4 * HUGE_PAGE);
    }
    char *end = sbrk(0);
    if (end > start) madvise(start, end - start, MADV_HUGEPAGE); /* it may have grown */
}
#else
static void tune_malloc(void) {}
#endif

static void *allocate(void *context, size_t size) {
    if (size != ARENA) return ordinary.alloc(context, size);
    char *arena = other_half;
    other_half = NULL;
    if (arena) return arena;

    tune_malloc();
    char *room = ordinary.alloc(context, 2 * HUGE_PAGE);
    if (!room) return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    if (before) munmap(room, before);
    arena = room + before;
    munmap(arena + HUGE_PAGE, HUGE_PAGE - before);
    madvise(arena, HUGE_PAGE, MADV_HUGEPAGE); /* if it is refused, the pages are ordinary */
    other_half = arena + ARENA;
    return arena;
}

static void install(void) {
    if (ordinary.alloc) return;
    PyObject_GetArenaAllocator(&ordinary);
    PyObjectArenaAllocator ours = {ordinary.ctx, allocate, ordinary.free};
    PyObject_SetArenaAllocator(&ours);
}
#else
static void install(void) {}
#endif

static PyObject *use_huge_pages(PyObject *module, PyObject *unused) {
    install();
    Py_RETURN_NONE;
}

enum { LINE = 64, EVENT_BYTES = 256 };

/* Events have left the processor's cache by the end of their wait. Fetched together, their parts
   take little longer than one. A hint never faults, whatever it points at. */
static PyObject *prefetch(PyObject *module, PyObject *events) {
    Py_ssize_t count = PyList_Check(events) ? PyList_GET_SIZE(events) : 0;
    for (Py_ssize_t i = 0; i < count; i++)
        for (int at = 0; at <= EVENT_BYTES; at += LINE)
            __builtin_prefetch((char *)PyList_GET_ITEM(events, i) + at);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *event = PyList_GET_ITEM(events, i);
        char **end = (char **)((char *)event + Py_TYPE(event)->tp_basicsize);
        for (char **field = (char **)(event + 1); field < end; field++) {
            if (*field == (char *)Py_None || *field == (char *)Py_False) continue;
            __builtin_prefetch(*field);
            __builtin_prefetch(*field + LINE);
        }
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"use_huge_pages", use_huge_pages, METH_NOARGS, NULL},
    {"prefetch", prefetch, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_heap", NULL, -1, methods};

PyMODINIT_FUNC PyInit__heap(void) { return PyModule_Create(&definition); }

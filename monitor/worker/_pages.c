/* Asks Linux for huge pages under Python's small objects. A worker reaches all over a large heap,
   and with ordinary pages it spends a twentieth of its time finding them. */

#include <Python.h>

#ifdef __linux__
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, ARENA = HUGE_PAGE / 2 };

static PyObjectArenaAllocator ordinary; /* mmap, whose munmap frees ours too */
static char *other_half;

static void *allocate(void *context, size_t size) {
    if (size != ARENA) return ordinary.alloc(context, size);
    char *arena = other_half;
    other_half = NULL;
    if (arena) return arena;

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

static PyMethodDef methods[] = {
    {"use_huge_pages", use_huge_pages, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pages", NULL, -1, methods};

PyMODINIT_FUNC PyInit__pages(void) { return PyModule_Create(&definition); }

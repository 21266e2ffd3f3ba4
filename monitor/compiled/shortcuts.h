/* The build puts this before a compiled module's own code.

   An event passes through more code than the processor's cache holds. So the usual case of each
   small operation is a few instructions in line, and all else is out of the way. Each falls back
   on what it stands for. */

#define USUAL static inline __attribute__((always_inline))
#define RARE static __attribute__((cold, noinline, unused))

static __typeof__(__Pyx_AddTraceback) __Pyx_AddTraceback __attribute__((cold));
static __typeof__(__Pyx_ParseKeywords) __Pyx_ParseKeywords __attribute__((cold));
static __typeof__(__Pyx__GetModuleGlobalName) __Pyx__GetModuleGlobalName __attribute__((cold));

USUAL void release(PyObject *object) {
    if (likely(Py_REFCNT(object) > 1)) Py_SET_REFCNT(object, Py_REFCNT(object) - 1);
    else Py_DecRef(object);
}

#undef __Pyx_DECREF
#undef __Pyx_XDECREF
#define __Pyx_DECREF(object) release((PyObject *)(object))
#define __Pyx_XDECREF(object) ({ PyObject *old = (PyObject *)(object); if (old) release(old); })

#define IS_SMALL_INT(object) (PyLong_CheckExact(object) && __Pyx_PyLong_IsCompact(object))

static __attribute__((noinline, unused)) int is_filled(PyObject *object) {
    if (PyLong_CheckExact(object)) return !__Pyx_PyLong_IsZero(object);
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) return Py_SIZE(object) > 0;
    if (PyDict_CheckExact(object)) return PyDict_GET_SIZE(object) > 0;
    return object == Py_None ? 0 : PyObject_IsTrue(object);
}

USUAL int quick_IsTrue(PyObject *object) {
    return object == Py_False ? 0 : object == Py_True ? 1 : is_filled(object);
}

USUAL PyObject *quick_FastCall(PyObject *function, PyObject *const *arguments, size_t count) {
    PyTypeObject *type = Py_TYPE(function);
    vectorcallfunc call = NULL;
    if (likely(type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL))
        call = *(vectorcallfunc *)((char *)function + type->tp_vectorcall_offset);
    return (likely(call) ? call : PyObject_Vectorcall)(function, arguments, count, NULL);
}

static __attribute__((noinline, unused)) PyObject *quick_GetItem(PyObject *from, PyObject *key) {
    if (PyDict_CheckExact(from)) return PyDict_Type.tp_as_mapping->mp_subscript(from, key);
    if (PyList_CheckExact(from) && IS_SMALL_INT(key)) {
        Py_ssize_t place = __Pyx_PyLong_CompactValue(key);
        if ((size_t)place < (size_t)Py_SIZE(from)) return Py_NewRef(PyList_GET_ITEM(from, place));
    }
    return PyObject_GetItem(from, key);
}

#define quick_GetItemInt(from, place, ...) ({ \
    PyObject *all = (from); \
    int is_plain = PyList_CheckExact(all) || PyTuple_CheckExact(all); \
    Py_ssize_t at = is_plain && (place) < 0 ? (place) + Py_SIZE(all) : (place); \
    likely(is_plain && (size_t)at < (size_t)Py_SIZE(all)) \
        ? Py_NewRef(PySequence_Fast_GET_ITEM(all, at)) \
        : __Pyx_GetItemInt(all, place, __VA_ARGS__); })

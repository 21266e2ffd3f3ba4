/* The build puts this before a compiled module's own code.

   The interpreter remembers, at each place in the code, where it last found an attribute. Cython
   looks it up by name each time, which costs about all that compiling saves. So these remember
   too, in the same way: until the type's version changes. All else takes the ordinary way. */

#include <structmember.h>

typedef struct {
    unsigned int version;
    PyObject *name;
    Py_ssize_t offset; /* of a slot */
    PyObject *method;  /* the type keeps it alive for as long as its version stands */
} Site;

#define SITE ({ static Site site; &site; })
#define SLOT(object, site) ((PyObject **)((char *)(object) + (site)->offset))

static inline int is_known(const Site *site, PyObject *object, PyObject *name) {
    return Py_TYPE(object)->tp_version_tag == site->version && name == site->name;
}

static void learn_slot(Site *site, PyTypeObject *type, PyObject *name) {
    PyObject *found = _PyType_Lookup(type, name);
    if (!found || !Py_IS_TYPE(found, &PyMemberDescr_Type) || !type->tp_version_tag) return;
    PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
    if (member->type != T_OBJECT_EX || member->flags) return;
    if (PyType_IsSubtype(type, PyDescr_TYPE(found)))
        *site = (Site){type->tp_version_tag, name, member->offset, NULL};
}

static Py_NO_INLINE PyObject *get_and_learn(Site *site, PyObject *object, PyObject *name) {
    PyTypeObject *type = Py_TYPE(object);
    if (type->tp_getattro == PyObject_GenericGetAttr) learn_slot(site, type, name);
    return PyObject_GetAttr(object, name);
}

static Py_NO_INLINE int set_and_learn(Site *site, PyObject *object, PyObject *name, PyObject *new) {
    PyTypeObject *type = Py_TYPE(object);
    if (type->tp_setattro == PyObject_GenericSetAttr) learn_slot(site, type, name);
    return PyObject_SetAttr(object, name, new);
}

static inline Py_ALWAYS_INLINE PyObject *get(Site *site, PyObject *object, PyObject *name) {
    if (likely(is_known(site, object, name) && *SLOT(object, site)))
        return Py_NewRef(*SLOT(object, site));
    return get_and_learn(site, object, name);
}

static inline int set(Site *site, PyObject *object, PyObject *name, PyObject *new) {
    if (unlikely(!is_known(site, object, name) || !new))
        return set_and_learn(site, object, name, new);
    Py_XSETREF(*SLOT(object, site), Py_NewRef(new));
    return 0;
}

static PyObject *call(Site *site, PyObject *name, PyObject *const *arguments, size_t count) {
    if (likely(is_known(site, arguments[0], name))) {
        PyObject *method = Py_NewRef(site->method);
        PyObject *result = PyObject_Vectorcall(method, arguments, PyVectorcall_NARGS(count), NULL);
        Py_DECREF(method);
        return result;
    }
    PyTypeObject *type = Py_TYPE(arguments[0]);
    /* An object with a dict of its own could hide its type's method. */
    int has_dict = type->tp_dictoffset || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
    if (type->tp_getattro == PyObject_GenericGetAttr && !has_dict) {
        PyObject *found = _PyType_Lookup(type, name);
        int is_method = found && PyType_HasFeature(Py_TYPE(found), Py_TPFLAGS_METHOD_DESCRIPTOR);
        if (is_method && type->tp_version_tag) *site = (Site){type->tp_version_tag, name, 0, found};
    }
    return PyObject_VectorcallMethod(name, arguments, count, NULL);
}

#define CACHED_GetAttrStr(object, name) get(SITE, object, name)
#define CACHED_SetAttrStr(object, name, new) set(SITE, object, name, new)
#define CACHED_FastCallMethod(name, arguments, count) call(SITE, name, arguments, count)

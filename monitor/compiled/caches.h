/* The build puts this before a compiled module's own code.

   The interpreter remembers, at each place in the code, where it last found an attribute. Cython
   looks it up by name each time, which costs about all that compiling saves. So these remember
   too, in the same way: until the type's version changes. All else takes the ordinary way. */

#include <structmember.h>

typedef struct {
    long long version;
    union {
        Py_ssize_t offset; /* of a slot */
        PyObject *method;  /* the type keeps it alive for as long as its version stands */
    };
} Site;

#define SITE ({ static Site site = {-1}; &site; })
#define SLOT(object, site) ((PyObject **)((char *)(object) + (site)->offset))
#define IS_KNOWN(site, object) likely(Py_TYPE(object)->tp_version_tag == (site)->version)

static void learn_slot(Site *site, PyTypeObject *type, PyObject *name) {
    PyObject *found = _PyType_Lookup(type, name);
    if (!found || !Py_IS_TYPE(found, &PyMemberDescr_Type) || !type->tp_version_tag) return;
    PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
    if (member->type != T_OBJECT_EX || member->flags) return;
    if (PyType_IsSubtype(type, PyDescr_TYPE(found)))
        *site = (Site){type->tp_version_tag, .offset = member->offset};
}

RARE PyObject *get_and_learn(Site *site, PyObject *object, PyObject **name) {
    PyTypeObject *type = Py_TYPE(object);
    if (type->tp_getattro == PyObject_GenericGetAttr) learn_slot(site, type, *name);
    return PyObject_GetAttr(object, *name);
}

RARE int set_and_learn(Site *site, PyObject *object, PyObject **name, PyObject *new) {
    PyTypeObject *type = Py_TYPE(object);
    if (type->tp_setattro == PyObject_GenericSetAttr) learn_slot(site, type, *name);
    return PyObject_SetAttr(object, *name, new);
}

RARE PyObject *call_and_learn(Site *site, PyObject **name, PyObject *const *arguments,
                              size_t count) {
    PyTypeObject *type = Py_TYPE(arguments[0]);
    /* An object with a dict of its own could hide its type's method. */
    int has_dict = type->tp_dictoffset || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
    if (type->tp_getattro == PyObject_GenericGetAttr && !has_dict) {
        PyObject *found = _PyType_Lookup(type, *name);
        int is_method = found && PyType_HasFeature(Py_TYPE(found), Py_TPFLAGS_METHOD_DESCRIPTOR);
        if (is_method && type->tp_version_tag)
            *site = (Site){type->tp_version_tag, .method = found};
    }
    return PyObject_VectorcallMethod(*name, arguments, count, NULL);
}

USUAL PyObject *get(Site *site, PyObject *object, PyObject **name) {
    if (IS_KNOWN(site, object) && likely(*SLOT(object, site)))
        return Py_NewRef(*SLOT(object, site));
    return get_and_learn(site, object, name);
}

USUAL int set(Site *site, PyObject *object, PyObject **name, PyObject *new) {
    if (!IS_KNOWN(site, object) || !new) return set_and_learn(site, object, name, new);
    PyObject *old = *SLOT(object, site);
    *SLOT(object, site) = Py_NewRef(new);
    if (old) release(old);
    return 0;
}

USUAL PyObject *call_method(Site *site, PyObject **name, PyObject *const *arguments, size_t count) {
    if (!IS_KNOWN(site, arguments[0])) return call_and_learn(site, name, arguments, count);
    PyObject *method = Py_NewRef(site->method);
    PyObject *result = quick_FastCall(method, arguments, PyVectorcall_NARGS(count));
    release(method);
    return result;
}

USUAL PyObject *call_get(Site *site, PyObject **name, PyObject *const *arguments, size_t count) {
    if (unlikely(!PyDict_CheckExact(arguments[0])) || PyVectorcall_NARGS(count) != 2)
        return call_method(site, name, arguments, count);
    PyObject *found = PyDict_GetItemWithError(arguments[0], arguments[1]);
    return found ? Py_NewRef(found) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* The name is always one of the module's constants, so a site need not remember it. */
#define CACHED_GetAttrStr(object, name) get(SITE, object, &(name))
#define CACHED_SetAttrStr(object, name, new) set(SITE, object, &(name), new)
#define CACHED_FastCallMethod(name, arguments, count) call_method(SITE, &(name), arguments, count)
#define CACHED_get(name, arguments, count) call_get(SITE, &(name), arguments, count)

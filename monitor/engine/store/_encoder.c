/* MessagePack for the rows and events of encoding.py: the same bytes as msgspec's, sooner.

   It knows where each field is, and fetches them all from memory at once. Any value that is not
   plain, such as a dict or text beyond ASCII, is left to msgspec. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

enum { MOST_LAYOUTS = 16, MOST_FIELDS = 48, NAME_BYTES = 16, AHEAD = 4, SMALL = 32 };
enum { FINGERPRINT_BYTES = 12, USUAL_EVENT = 200 };

typedef struct {
    PyTypeObject *type;
    int count, is_array;
    Py_ssize_t offsets[MOST_FIELDS];
    PyObject *defaults[MOST_FIELDS]; /* a map leaves these out */
    char names[MOST_FIELDS][NAME_BYTES];
} Layout;

typedef struct {
    unsigned char *start, *at, *end;
    PyObject *bytes, *otherwise;
} Output;

static Layout layouts[MOST_LAYOUTS];
static int layout_count;
static PyObject *seq_name;
static uint32_t crc_tables[8][256];

#define FIELD(object, layout, i) (*(PyObject **)((char *)(object) + (layout)->offsets[i]))

static int grow(Output *out, Py_ssize_t more) {
    Py_ssize_t used = out->at - out->start, size = 2 * used + more;
    if (out->bytes) _PyBytes_Resize(&out->bytes, size);
    else out->bytes = PyBytes_FromStringAndSize(NULL, size);
    if (!out->bytes) return 0;
    out->start = (unsigned char *)PyBytes_AS_STRING(out->bytes);
    out->at = out->start + used;
    out->end = out->start + size;
    return 1;
}

static inline int has_room(Output *out, Py_ssize_t size) {
    return out->end - out->at >= size || grow(out, size);
}

static inline void put(Output *out, int tag, uint64_t number, int bytes) {
    unsigned char *at = out->at;
    *at++ = tag;
    while (bytes--) *at++ = number >> 8 * bytes;
    out->at = at;
}

static inline void put_length(Output *out, int short_tag, int long_tag, Py_ssize_t length) {
    if (length < 16) *out->at++ = short_tag | length;
    else if (length < 1 << 16) put(out, long_tag, length, 2);
    else put(out, long_tag + 1, length, 4);
}

static int write_other(Output *out, PyObject *value);

static inline __attribute__((always_inline)) int write_value(Output *out, PyObject *value) {
    if (!has_room(out, SMALL)) return 0;
    if (value == Py_None || value == Py_False) {
        *out->at++ = value == Py_None ? 0xC0 : 0xC2;
        return 1;
    }
    if (PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value)) {
        Py_ssize_t size = PyUnicode_GET_LENGTH(value);
        if (size >= 256) return write_other(out, value);
        if (!has_room(out, size + 2)) return 0;
        put(out, size < 32 ? 0xA0 | size : 0xD9, size, size >= 32);
        memcpy(out->at, PyUnicode_DATA(value), size);
        out->at += size;
        return 1;
    }
    if (!PyLong_CheckExact(value)) return write_other(out, value);
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow || number < -32) return write_other(out, value);
    if (number < 128) *out->at++ = number;
    else if (number < 1 << 8) put(out, 0xCC, number, 1);
    else if (number < 1 << 16) put(out, 0xCD, number, 2);
    else if (number < 1LL << 32) put(out, 0xCE, number, 4);
    else put(out, 0xCF, number, 8);
    return 1;
}

static int write_struct(Output *out, PyObject *value, const Layout *layout) {
    int count = layout->count;
    if (layout->is_array) {
        for (int i = 0; i < count; i++) __builtin_prefetch(FIELD(value, layout, i));
        put_length(out, 0x90, 0xDC, count);
        for (int i = 0; i < count; i++)
            if (!write_value(out, FIELD(value, layout, i))) return 0;
        return 1;
    }
    unsigned char given[MOST_FIELDS], length = 0;
    for (int i = 0; i < count; i++) {
        __builtin_prefetch(FIELD(value, layout, i));
        given[length] = i;
        length += FIELD(value, layout, i) != layout->defaults[i];
    }
    put(out, 0xDE, length, 2); /* as msgspec does, for a struct with more than 15 fields */
    for (int i = 0; i < length; i++) {
        const char *name = layout->names[given[i]];
        if (!has_room(out, NAME_BYTES)) return 0;
        memcpy(out->at, name, NAME_BYTES);
        out->at += 1 + (*name & 0x1F);
        if (!write_value(out, FIELD(value, layout, given[i]))) return 0;
    }
    return 1;
}

static inline void fetch(PyObject *row) {
    for (int at = 0; at <= 256; at += 64) __builtin_prefetch((char *)row + at);
}

static int write_items(Output *out, PyObject *items) {
    Py_ssize_t count = PySequence_Fast_GET_SIZE(items);
    put_length(out, 0x90, 0xDC, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i + AHEAD < count) fetch(PySequence_Fast_GET_ITEM(items, i + AHEAD));
        if (!write_value(out, PySequence_Fast_GET_ITEM(items, i))) return 0;
    }
    return 1;
}

static int write_other(Output *out, PyObject *value) {
    if (PyFloat_CheckExact(value)) {
        union { double real; uint64_t bits; } number = {PyFloat_AS_DOUBLE(value)};
        return put(out, 0xCB, number.bits, 8), 1;
    }
    if (value == Py_True) return put(out, 0xC3, 0, 0), 1;
    for (const Layout *layout = layouts; layout < layouts + layout_count; layout++)
        if (Py_IS_TYPE(value, layout->type)) return write_struct(out, value, layout);
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) return write_items(out, value);
    PyObject *encoded = PyObject_CallOneArg(out->otherwise, value);
    int is_written = encoded && has_room(out, PyBytes_GET_SIZE(encoded));
    if (is_written) {
        memcpy(out->at, PyBytes_AS_STRING(encoded), PyBytes_GET_SIZE(encoded));
        out->at += PyBytes_GET_SIZE(encoded);
    }
    Py_XDECREF(encoded);
    return is_written;
}

static PyObject *finish(Output *out, int is_whole) {
    if (is_whole) _PyBytes_Resize(&out->bytes, out->at - out->start);
    else Py_CLEAR(out->bytes);
    return out->bytes;
}

static PyObject *encode(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_BadArgument(), NULL;
    Output out = {.otherwise = arguments[0]};
    return finish(&out, grow(&out, 8192) && write_value(&out, arguments[1]));
}

static uint32_t crc32(const unsigned char *at, const unsigned char *end) {
    uint32_t crc = ~0u;
    for (; end - at >= 8; at += 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++) next ^= crc_tables[3 - i][at[4 + i]];
        for (int i = 0; i < 4; i++) next ^= crc_tables[7 - i][at[i] ^ (crc >> 8 * i & 0xFF)];
        crc = next;
    }
    while (at < end) crc = crc >> 8 ^ crc_tables[0][(crc ^ *at++) & 0xFF];
    return ~crc;
}

static int write_event(Output *out, PyObject *event, unsigned char *print) {
    Py_ssize_t start = out->at - out->start;
    PyObject *seq = write_value(out, event) ? PyObject_GetAttr(event, seq_name) : NULL;
    if (!seq) return 0;
    uint64_t number = seq == Py_None ? 0 : PyLong_AsLongLong(seq);
    Py_DECREF(seq);
    uint32_t crc = crc32(out->start + start, out->at);
    for (int i = 0; i < 8; i++) print[i] = number >> 8 * i;
    for (int i = 0; i < 4; i++) print[8 + i] = crc >> 8 * i;
    return number != (uint64_t)-1 || !PyErr_Occurred();
}

static PyObject *encode_events(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 2 || !PyList_Check(arguments[1])) return PyErr_BadArgument(), NULL;
    Py_ssize_t count = PyList_GET_SIZE(arguments[1]);
    Output out = {.otherwise = arguments[0]};
    PyObject *prints = PyBytes_FromStringAndSize(NULL, count * FINGERPRINT_BYTES);
    int is_whole = prints && grow(&out, SMALL + count * USUAL_EVENT);
    if (is_whole) put_length(&out, 0x90, 0xDC, count);
    for (Py_ssize_t i = 0; is_whole && i < count; i++) {
        char *print = PyBytes_AS_STRING(prints) + i * FINGERPRINT_BYTES;
        is_whole = write_event(&out, PyList_GET_ITEM(arguments[1], i), (unsigned char *)print);
    }
    return Py_BuildValue("NN", finish(&out, is_whole), prints);
}

/* Takes a struct's type, its fields' descriptors, and their defaults unless it is an array. */
static PyObject *describe(PyObject *module, PyObject *arguments) {
    PyObject *type, *fields, *defaults;
    if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyType_Type, &type, &PyTuple_Type, &fields,
                          &PyTuple_Type, &defaults))
        return NULL;
    Layout layout = {(PyTypeObject *)type, PyTuple_GET_SIZE(fields), !PyTuple_GET_SIZE(defaults)};
    int fits = layout_count < MOST_LAYOUTS && layout.count <= MOST_FIELDS;
    fits &= layout.is_array || (PyTuple_GET_SIZE(defaults) == layout.count && layout.count > 15);
    for (int i = 0; fits && i < layout.count; i++) {
        PyObject *field = PyTuple_GET_ITEM(fields, i);
        if (!(fits = Py_IS_TYPE(field, &PyMemberDescr_Type))) break;
        PyMemberDef *member = ((PyMemberDescrObject *)field)->d_member;
        layout.offsets[i] = member->offset;
        if (layout.is_array) continue;
        layout.defaults[i] = PyTuple_GET_ITEM(defaults, i);
        layout.names[i][0] = 0xA0 | strlen(member->name);
        if ((fits = strlen(member->name) < NAME_BYTES))
            memcpy(layout.names[i] + 1, member->name, strlen(member->name));
    }
    if (fits) { /* or else msgspec writes it */
        Py_INCREF(arguments);
        layouts[layout_count++] = layout;
    }
    return PyBool_FromLong(fits);
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_VARARGS, NULL},
    {"encode", (PyCFunction)(void (*)(void))encode, METH_FASTCALL, NULL},
    {"encode_events", (PyCFunction)(void (*)(void))encode_events, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_encoder", NULL, -1, methods};

PyMODINIT_FUNC PyInit__encoder(void) {
    for (int table = 0; table < 8; table++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t crc = table ? crc_tables[table - 1][byte] : byte;
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
            crc_tables[table][byte] = crc;
        }
    return (seq_name = PyUnicode_InternFromString("seq")) ? PyModule_Create(&definition) : NULL;
}

/* The usual events records, read in C. avro_reader.py makes the plan, and fastavro reads the rest.

   Whatever is out of the ordinary gives None, so every refusal is worded in one place. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { TEXT, NAME, DIGEST, LONG, BOOLEAN, DOUBLE, MAP }; /* as in avro_reader._KINDS */
enum { MOST_FIELDS = 64, HEADER_SIZE = 10 };
enum { SHARED_NAMES = 1 << 13, SHARED_DIGESTS = 1 << 11, LONGEST_SHARED = 128 };

typedef struct {
    int slot, kind, is_nullable, limit;
} Field;

typedef struct {
    const unsigned char *at, *end;
} Input;

/* Names recur, and one object for each saves making, hashing and keeping it again.
   Digests recur only briefly, and have their own part so that they push no name out. */
static struct {
    uint64_t hash;
    PyObject *text;
} shared[SHARED_NAMES + SHARED_DIGESTS];

static int read_long(Input *in, int64_t *value) {
    uint64_t number = 0;
    for (int shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        unsigned char byte = *in->at++;
        if (shift == 63 && byte > 1) return 0;
        number |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) {
            *value = (int64_t)(number >> 1) ^ -(int64_t)(number & 1);
            return 1;
        }
    }
    return 0;
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

static uint64_t hash_of(const char *bytes, int64_t size) {
    uint64_t hash = size, word = 0;
    for (int64_t at = 0; at < size && size >= 8; at += 8) {
        memcpy(&word, bytes + Py_MIN(at, size - 8), 8);
        hash = mix(hash, word);
    }
    for (int64_t at = 0; at < size && size < 8; at++) word = word << 8 | (unsigned char)bytes[at];
    return mix(hash, word);
}

static PyObject *read_text(Input *in, int64_t limit, int kind) {
    int64_t size;
    if (!read_long(in, &size) || size < 0 || size > limit || size > in->end - in->at) return NULL;
    const char *bytes = (const char *)in->at;
    in->at += size;
    if (kind == TEXT || size > LONGEST_SHARED) return PyUnicode_DecodeUTF8(bytes, size, NULL);

    uint64_t hash = hash_of(bytes, size);
    size_t place = kind == NAME ? hash % SHARED_NAMES : SHARED_NAMES + hash % SHARED_DIGESTS;
    PyObject *text = shared[place].text;
    if (text && shared[place].hash == hash && PyUnicode_GET_LENGTH(text) == size &&
        !memcmp(PyUnicode_DATA(text), bytes, size))
        return Py_NewRef(text);
    text = PyUnicode_DecodeUTF8(bytes, size, NULL);
    if (text && PyUnicode_IS_ASCII(text)) {
        shared[place].hash = hash;
        Py_XSETREF(shared[place].text, Py_NewRef(text));
    }
    return text;
}

static PyObject *read_map(Input *in) {
    int64_t count, end;
    if (!read_long(in, &count) || count <= 0) return NULL;
    PyObject *map = PyDict_New();
    while (map && count--) {
        PyObject *name = read_text(in, INT64_MAX, NAME);
        PyObject *text = name ? read_text(in, INT64_MAX, NAME) : NULL;
        if (!text || PyDict_SetItem(map, name, text)) Py_CLEAR(map);
        Py_XDECREF(name);
        Py_XDECREF(text);
    }
    if (!read_long(in, &end) || end) Py_CLEAR(map);
    return map;
}

/* NULL, with or without an exception, is for Python to look at. */
static PyObject *read_field(Input *in, const Field *field) {
    int64_t number;
    if (in->at == in->end) return NULL;
    if (field->is_nullable) {
        unsigned char branch = *in->at++;
        if (branch == 0) Py_RETURN_NONE;
        if (branch != 2 || in->at == in->end) return NULL;
    }
    switch (field->kind) {
    case TEXT:
    case NAME:
    case DIGEST:
        return read_text(in, field->limit, field->kind);
    case LONG:
        return read_long(in, &number) ? PyLong_FromLongLong(number) : NULL;
    case BOOLEAN:
        return *in->at > 1 ? NULL : PyBool_FromLong(*in->at++);
    case DOUBLE:
        if (in->end - in->at < 8) return NULL;
        in->at += 8;
        return PyFloat_FromDouble(PyFloat_Unpack8((const char *)in->at - 8, 1));
    default:
        return read_map(in);
    }
}

/* All that `check_shape` asks of a field, in two bits. ODD says that it may ask more. */
enum { NONE, BLANK, FILLED, ODD };

static int shape_of(PyObject *value, const Field *field) {
    if (value == Py_None) return NONE;
    switch (field->kind) {
    case NAME:
    case DIGEST:
        return PyUnicode_GET_LENGTH(value) ? FILLED : BLANK;
    case LONG:
        return PyLong_AsLongLong(value) < 0 ? BLANK : FILLED;
    case BOOLEAN:
        return value == Py_True ? FILLED : BLANK;
    case DOUBLE:
        return isfinite(PyFloat_AS_DOUBLE(value)) ? FILLED : ODD;
    default:
        return ODD;
    }
}

/* `op` holds the arguments of a blank event, its fields as an array of `Field`, and room for the
   shapes that `check` has passed. */
static PyObject *read_event(Input *in, PyObject *op, PyObject *namespace, PyObject *plan) {
    PyObject *blank = PyTuple_GET_ITEM(op, 0), *layout = PyTuple_GET_ITEM(op, 1);
    Py_ssize_t size = PyTuple_GET_SIZE(blank), done = 0;
    Py_ssize_t count = PyBytes_GET_SIZE(layout) / (Py_ssize_t)sizeof(Field);
    const Field *fields = (const Field *)PyBytes_AS_STRING(layout);
    if (size > MOST_FIELDS || count > 30) return NULL;

    PyObject *arguments[MOST_FIELDS], *value;
    memcpy(arguments, &PyTuple_GET_ITEM(blank, 0), size * sizeof(PyObject *));
    arguments[0] = namespace;
    uint64_t shape = PyUnicode_GET_LENGTH(namespace) ? FILLED : BLANK;
    int is_odd = 0;
    for (; done < count && (value = read_field(in, &fields[done])); done++) {
        int own = shape_of(arguments[fields[done].slot] = value, &fields[done]);
        shape = shape << 2 | own;
        is_odd |= own == ODD;
    }
    PyObject *make = PyTuple_GET_ITEM(plan, 0), *check = PyTuple_GET_ITEM(plan, 1);
    PyObject *event = done == count ? PyObject_Vectorcall(make, arguments, size, NULL) : NULL;
    while (done--) Py_DECREF(arguments[fields[done].slot]);

    PyObject *shapes = PyTuple_GET_ITEM(op, 2);
    size_t place = mix(0, shape) % (PyByteArray_GET_SIZE(shapes) / sizeof shape);
    uint64_t *passed = (uint64_t *)PyByteArray_AS_STRING(shapes) + place;
    if (!event || (*passed == shape && !is_odd)) return event;
    PyObject *checked = PyObject_CallOneArg(check, event);
    if (checked) *passed = shape;
    else Py_CLEAR(event);
    Py_XDECREF(checked);
    return event;
}

static int read_record(PyObject *record, PyObject *plan, PyObject *events) {
    if (!PyBytes_Check(record)) return 0;
    Py_ssize_t size = PyBytes_GET_SIZE(record);
    if (size < HEADER_SIZE || size > PyLong_AsSsize_t(PyTuple_GET_ITEM(plan, 4))) return 0;
    const unsigned char *data = (const unsigned char *)PyBytes_AS_STRING(record);
    PyObject *versions = PyTuple_GET_ITEM(plan, 2), *ops = NULL;
    for (Py_ssize_t i = 0; !ops && i < PyTuple_GET_SIZE(versions); i++) {
        PyObject *version = PyTuple_GET_ITEM(versions, i); /* its header, and its ops */
        if (!memcmp(PyBytes_AS_STRING(PyTuple_GET_ITEM(version, 0)), data, HEADER_SIZE))
            ops = PyTuple_GET_ITEM(version, 1);
    }
    Input in = {data + HEADER_SIZE, data + size};
    long longest = PyLong_AsLong(PyTuple_GET_ITEM(plan, 3));
    PyObject *namespace = ops ? read_text(&in, longest, NAME) : NULL;
    int64_t count = 0, end;
    int is_usual = namespace && read_long(&in, &count) && count > 0;
    while (is_usual && count--) {
        PyObject *event = NULL;
        int branch = in.at < in.end ? *in.at++ : 1; /* of the union: twice the op's number */
        if (branch % 2 == 0 && branch / 2 < PyTuple_GET_SIZE(ops))
            event = read_event(&in, PyTuple_GET_ITEM(ops, branch / 2), namespace, plan);
        is_usual = event && !PyList_Append(events, event);
        Py_XDECREF(event);
    }
    Py_XDECREF(namespace);
    return is_usual && read_long(&in, &end) && !end && in.at == in.end;
}

static PyObject *read_records(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(arguments[0]) || !PyList_Check(arguments[1])) Py_RETURN_NONE;
    PyObject *events = PyList_New(0);
    for (Py_ssize_t i = 0; events && i < PyList_GET_SIZE(arguments[1]); i++) {
        PyObject *record = Py_NewRef(PyList_GET_ITEM(arguments[1], i));
        if (!read_record(record, arguments[0], events)) Py_CLEAR(events);
        Py_DECREF(record);
    }
    if (events || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError))) return events;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"read_records", (PyCFunction)(void (*)(void))read_records, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }

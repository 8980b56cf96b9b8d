// The two halves of a replayed call that Python is too slow for: its signature, and its launches.
// transcript.py writes the launches, and replay.py calls both halves.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#include "ATen/dlpack.h"
#include "cuda.h"

enum { MAX_WORDS = 1024, MAX_TENSORS = 256, MAX_PARAMS = 256, ALIGNMENT = 128 };
enum { TENSOR, INTEGER, REAL, TUPLE, OBJECT };

static DLPackExchangeAPI *torch_api;
static PyObject *tensor_types, *settings, *requires_grad_name;  // the first setting is torch.is_grad_enabled

typedef struct {
  int count;
  int64_t words[MAX_WORDS];
  bool tracks_gradients;
  PyObject *objects, *tensors;  // lists
} Signature;

static bool push(Signature *signature, int64_t word) {
  if (signature->count == MAX_WORDS) return false;
  signature->words[signature->count++] = word;
  return true;
}

static bool add_tensor(Signature *signature, PyObject *tensor) {
  if (signature->tracks_gradients) {
    PyObject *tracked = PyObject_GetAttr(tensor, requires_grad_name);
    Py_XDECREF(tracked);
    if (tracked != Py_False) return false;
  }
  DLTensor view;
  if (torch_api->dltensor_from_py_object_no_sync(tensor, &view)) return false;
  bool fits = push(signature, TENSOR) && push(signature, view.ndim) &&
              push(signature, view.dtype.code | view.dtype.bits << 8 | view.dtype.lanes << 16) &&
              push(signature, (int64_t)view.device.device_type << 32 | (uint32_t)view.device.device_id) &&
              push(signature, ((uintptr_t)view.data + view.byte_offset) % ALIGNMENT);
  for (int i = 0; i < view.ndim; i++)
    fits = fits && push(signature, view.shape[i]) && push(signature, view.strides[i]);
  return fits && !PyList_Append(signature->tensors, tensor);
}

// Numbers count by their types and bits, since 1, 1.0 and True are equal in Python and not to Triton.
static bool add(Signature *signature, PyObject *value) {
  PyObject *type = (PyObject *)Py_TYPE(value), *plain = PyTuple_GET_ITEM(tensor_types, 0);
  if (type == plain || type == PyTuple_GET_ITEM(tensor_types, 1)) return add_tensor(signature, value);
  if (PyFloat_CheckExact(value)) {
    union { double real; int64_t bits; } number = {PyFloat_AS_DOUBLE(value)};
    return push(signature, REAL) && push(signature, number.bits);
  }
  if (PyTuple_CheckExact(value)) {
    bool fits = push(signature, TUPLE) && push(signature, PyTuple_GET_SIZE(value));
    for (Py_ssize_t i = 0; fits && i < PyTuple_GET_SIZE(value); i++) fits = add(signature, PyTuple_GET_ITEM(value, i));
    return fits;
  }
  int overflow = 1;
  int64_t integer = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
  if (!overflow) return push(signature, INTEGER) && push(signature, integer);
  // A subclass of Tensor may hold no memory of its own, and a named tuple may hide tensors.
  if (PyObject_TypeCheck(value, (PyTypeObject *)plain) || PyTuple_Check(value)) return false;
  // An object that equals only itself is held weakly, since its tensors would stay allocated with it.
  bool is_unique = Py_TYPE(value)->tp_hash == PyBaseObject_Type.tp_hash && Py_TYPE(value)->tp_weaklistoffset;
  PyObject *held = is_unique ? PyWeakref_NewRef(value, NULL) : Py_NewRef(value);
  bool added = held && !PyList_Append(signature->objects, held);
  Py_XDECREF(held);
  return added && push(signature, OBJECT) && push(signature, (intptr_t)type);
}

static bool add_call(Signature *signature, PyObject *args, PyObject *kwargs) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(settings); i++) {
    PyObject *value = PyObject_CallNoArgs(PyTuple_GET_ITEM(settings, i));
    if (!i) signature->tracks_gradients = value == Py_True;
    bool added = value && !PyList_Append(signature->objects, value);
    Py_XDECREF(value);
    if (!added) return false;
  }
  if (!add(signature, args)) return false;
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, &name, &value);)
    if (!add(signature, name) || !add(signature, value)) return false;
  return true;
}

// signature(args, kwargs) -> (key, tensors). The key is None for a call that must not be replayed.
static PyObject *signature_of(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  Signature signature;
  signature.count = 0;
  signature.objects = PyList_New(0);
  signature.tensors = PyList_New(0);
  PyObject *key = NULL, *words = NULL;
  if (signature.objects && signature.tensors && add_call(&signature, args[0], args[1]) &&
      (words = PyBytes_FromStringAndSize((char *)signature.words, signature.count * sizeof(int64_t))) &&
      !PyList_Append(signature.objects, words))
    key = PyList_AsTuple(signature.objects);
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();  // the function will raise its own
  PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, key ? key : Py_None, signature.tensors);
  Py_XDECREF(key);
  Py_XDECREF(words);
  Py_XDECREF(signature.objects);
  Py_XDECREF(signature.tensors);
  return result;
}

typedef struct {
  int32_t tensor;  // whose address is added to the word, or -1
  int32_t map;     // the index of the tensor map that gets that address, or -1
  uint64_t word;   // the driver reads as many bytes as the parameter has
} Param;

typedef struct {
  CUfunction function;
  unsigned x, y, z, threads, shared_bytes, is_dependent, params, maps;
} Header;  // followed by its params, and then its tensor maps

static CUresult send(const char *recorded, const uintptr_t *addresses, CUstream stream) {
  Header header;
  memcpy(&header, recorded, sizeof header);
  Param params[MAX_PARAMS];
  _Alignas(ALIGNMENT) char maps[MAX_PARAMS][sizeof(CUtensorMap)];
  void *pointers[MAX_PARAMS];
  memcpy(params, recorded + sizeof header, header.params * sizeof(Param));
  memcpy(maps, recorded + sizeof header + header.params * sizeof(Param), header.maps * sizeof(CUtensorMap));
  for (unsigned i = 0; i < header.params; i++) {
    Param *param = &params[i];
    if (param->tensor >= 0) param->word += addresses[param->tensor];
    pointers[i] = param->map < 0 ? (void *)&param->word : maps[param->map];
    CUresult status = param->map < 0 ? CUDA_SUCCESS : cuTensorMapReplaceAddress(pointers[i], (void *)param->word);
    if (status) return status;
  }
  CUlaunchAttribute dependent = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  dependent.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config = {header.x, header.y, header.z, header.threads, 1, 1, header.shared_bytes,
                           stream, &dependent, header.is_dependent};
  return cuLaunchKernelEx(&config, header.function, pointers, NULL);
}

// A thread that has made no CUDA call yet, such as autograd's, has no current context.
static CUresult enter_context(int device) {
  CUcontext context;
  CUresult status = cuCtxGetCurrent(&context);
  if (status || context) return status;
  return (status = cuDevicePrimaryCtxRetain(&context, device)) ? status : cuCtxSetCurrent(context);
}

// launch(launches, tensors, device) sends each recorded launch to the current stream, with these tensors.
static PyObject *launch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  uintptr_t addresses[MAX_TENSORS];
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[1]); i++) {
    DLTensor view;
    if (torch_api->dltensor_from_py_object_no_sync(PyList_GET_ITEM(args[1], i), &view)) return NULL;
    addresses[i] = (uintptr_t)view.data + view.byte_offset;
  }
  int device = PyLong_AsLong(args[2]);
  void *stream = NULL;
  if (device >= 0 && torch_api->current_work_stream(kDLCUDA, device, &stream)) return NULL;
  CUresult status;
  Py_BEGIN_ALLOW_THREADS  // the driver blocks while its queue is full
  status = enter_context(device);
  for (Py_ssize_t i = 0; !status && i < PyTuple_GET_SIZE(args[0]); i++)
    status = send(PyBytes_AS_STRING(PyTuple_GET_ITEM(args[0], i)), addresses, stream);
  Py_END_ALLOW_THREADS
  if (!status) Py_RETURN_NONE;
  const char *text = "unknown";
  cuGetErrorString(status, &text);
  return PyErr_Format(PyExc_RuntimeError, "CUDA error in a replayed launch: %s", text);
}

// configure(torch's DLPack capsule, (Tensor, Parameter), settings), before any other call.
static PyObject *configure(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!(torch_api = PyCapsule_GetPointer(args[0], "dlpack_exchange_api"))) return NULL;
  tensor_types = Py_NewRef(args[1]);
  settings = Py_NewRef(args[2]);
  Py_RETURN_NONE;
}

#define FAST(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {FAST("signature", signature_of), FAST("launch", launch), FAST("configure", configure), {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernelgrid_replay", NULL, -1, methods};

PyMODINIT_FUNC PyInit_kernelgrid_replay(void) {
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntMacro(module, MAX_TENSORS) || PyModule_AddIntMacro(module, MAX_PARAMS))) Py_CLEAR(module);
  return module;
}

// What a careless extension does: it takes a tensor's address, and then allocates.
#include <Python.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

extern "C" int keeps_its_address(c10::TensorImpl* impl, int count) {
  at::Tensor x(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
  const void* address = x.const_data_ptr();
  std::vector<at::Tensor> others;
  for (int i = 0; i < count; ++i) others.push_back(at::empty_like(x));
  // An operand counts as just used, so only those that are not would be evicted.
  for (int i = 0; i < count; ++i) others.push_back(at::empty_like(others.back()));
  return address == x.const_data_ptr();
}

// And it writes with no sign that PyTorch could see.
extern "C" void doubles_in_place(c10::TensorImpl* impl) {
  float* values = impl->mutable_data_ptr_impl<float>();
  for (int64_t i = 0; i < impl->numel(); ++i) values[i] *= 2;
}

// The same write, from a Python module that is linked to PyTorch.
extern PyObject* THPVariableClass;

static PyObject* doubles(PyObject*, PyObject* tensor) {
  if (PyObject_IsInstance(tensor, THPVariableClass) != 1) Py_RETURN_FALSE;
  PyObject* impl = PyObject_GetAttrString(tensor, "_cdata");
  doubles_in_place(static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl)));
  Py_DECREF(impl);
  Py_RETURN_TRUE;
}

static PyMethodDef methods[] = {{"doubles", doubles, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "careless", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_careless() { return PyModule_Create(&definition); }

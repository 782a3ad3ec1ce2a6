// An extension whose kernel takes raw pointers from tensors, behind the dispatcher's back.

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace {

// out = x * weight, for contiguous float vectors.
PyObject* scale(PyObject* /*module*/, PyObject* arguments) {
  HANDLE_TH_ERRORS
  const auto tensor = [&](int index) {
    return THPVariable_Unpack(PyTuple_GetItem(arguments, index));
  };
  const auto* x = tensor(0).const_data_ptr<float>();
  const auto* weight = tensor(1).const_data_ptr<float>();
  auto* out = tensor(2).mutable_data_ptr<float>();
  for (int64_t index = 0; index < tensor(0).numel(); ++index) {
    out[index] = x[index] * weight[index];
  }
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

}  // namespace

PyMODINIT_FUNC PyInit_raw_kernel() {
  static std::array<PyMethodDef, 2> methods{{{"scale", scale, METH_VARARGS, nullptr}, {}}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "raw_kernel", nullptr, -1, methods.data()};
  return PyModule_Create(&module);
}

// The same from addresses, as a Triton launcher passes them.
extern "C" __attribute__((visibility("default"))) void scale_at(const float* x, const float* weight,
                                                                float* out, int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    out[index] = x[index] * weight[index];
  }
}

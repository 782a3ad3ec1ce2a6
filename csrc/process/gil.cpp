#include "csrc/process/gil.h"

#include <dlfcn.h>

namespace lazyshard {
namespace {

template <typename Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// The library does not link Python, so in a LibTorch program these are null.
struct PythonApi {
  int (*is_initialized)() = find_function<int()>("Py_IsInitialized");
  int (*has_gil)() = find_function<int()>("PyGILState_Check");
  void* (*save_thread)() = find_function<void*()>("PyEval_SaveThread");
  void (*restore_thread)(void*) = find_function<void(void*)>("PyEval_RestoreThread");
};

const PythonApi python_api;

}  // namespace

WithoutGil::WithoutGil() {
  if (python_api.has_gil != nullptr && python_api.is_initialized() != 0 &&
      python_api.has_gil() != 0) {
    thread_state_ = python_api.save_thread();
  }
}

WithoutGil::~WithoutGil() {
  if (thread_state_ != nullptr) {
    python_api.restore_thread(thread_state_);
  }
}

}  // namespace lazyshard

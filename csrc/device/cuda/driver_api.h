#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

// CUDA's driver API. Its library is opened at run time, since a machine that builds need not have
// it.

namespace lazyshard::cuda {

// Null if the driver is too old for it.
inline void* find_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  TORCH_CHECK(library != nullptr, "the CUDA driver, libcuda.so.1, was not found");
  return dlsym(library, name);
}

// cuda.h renames most functions to their present versions, so a name is expanded before it is used.
#define LAZYSHARD_QUOTE(name) #name
#define LAZYSHARD_FIND(function)                                                           \
  [] {                                                                                     \
    static void* const symbol = ::lazyshard::cuda::find_symbol(LAZYSHARD_QUOTE(function)); \
    return reinterpret_cast<decltype(&(function))>(symbol);                                \
  }()
#define LAZYSHARD_CALL(function, ...) \
  ::lazyshard::cuda::call(#function, LAZYSHARD_FIND(function), __VA_ARGS__)

template <typename... Parameters>
void call(const char* name, CUresult (*function)(Parameters...),
          std::type_identity_t<Parameters>... arguments) {
  TORCH_CHECK(function != nullptr, "the CUDA driver has no ", name);
  if (const CUresult result = function(arguments...); result != CUDA_SUCCESS) {
    const char* text = nullptr;
    LAZYSHARD_FIND(cuGetErrorString)(result, &text);
    TORCH_CHECK_WITH(OutOfMemoryError, result != CUDA_ERROR_OUT_OF_MEMORY, name, ": ", text);
    TORCH_CHECK(false, name, ": ", text != nullptr ? text : "unknown error");
  }
}

// Makes torch's context for a device current. A new thread has none until it first uses torch's.
class InContext {
 public:
  explicit InContext(c10::Device device) { LAZYSHARD_CALL(cuCtxPushCurrent, primary(device)); }
  ~InContext() {
    CUcontext popped = nullptr;
    LAZYSHARD_FIND(cuCtxPopCurrent)(&popped);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  static CUcontext primary(c10::Device device) {
    static std::mutex mutex;
    static auto* const contexts = new std::map<c10::DeviceIndex, CUcontext>;
    const std::lock_guard lock(mutex);
    CUcontext& context = (*contexts)[device.index()];
    if (context == nullptr) {
      CUdevice handle = 0;
      LAZYSHARD_CALL(cuInit, 0);
      LAZYSHARD_CALL(cuDeviceGet, &handle, device.index());
      LAZYSHARD_CALL(cuDevicePrimaryCtxRetain, &context, handle);
    }
    return context;
  }
};

}  // namespace lazyshard::cuda

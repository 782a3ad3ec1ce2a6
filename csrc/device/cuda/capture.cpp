// Needs no header of CUDA's, so every build has it.

#include <dlfcn.h>

#include "csrc/device/fast_paths.h"

namespace lazyshard {

bool driver_is_capturing(const c10::Stream& stream) {
  if (!stream.device().is_cuda()) {
    return false;
  }
  // CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*). 0 is success, and "none".
  using Query = int (*)(void*, int*);
  static const auto query = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    TORCH_CHECK(driver != nullptr, "lazyshard: the CUDA driver, libcuda.so.1, was not found.");
    return reinterpret_cast<Query>(dlsym(driver, "cuStreamIsCapturing"));
  }();
  int status = 0;
  return query(stream.native_handle(), &status) == 0 && status != 0;
}

}  // namespace lazyshard

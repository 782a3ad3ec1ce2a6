#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/runtime/guards/guard.h"

namespace lazyshard {

// Autocast on this thread, to the `param_dtype` with which the parameters were sharded, if any. A
// LibTorch module's forward reads its own members, so casts cannot be put in their places.
class MixedPrecision final : public Guard {
 public:
  explicit MixedPrecision(const std::vector<at::Tensor>& parameters);

  void enter() override;
  void leave(bool completed) override;

 private:
  // Exchanges these with the thread's settings.
  void swap_settings();

  c10::DeviceType device_ = at::kCPU;
  std::optional<c10::ScalarType> dtype_;
  bool enabled_ = true;
};

}  // namespace lazyshard

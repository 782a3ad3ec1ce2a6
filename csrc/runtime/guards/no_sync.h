#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/runtime/guards/guard.h"

namespace lazyshard {

// While it lasts, a backward on any thread leaves these parameters' gradients whole and unaveraged.
class NoSync final : public Guard {
 public:
  explicit NoSync(std::vector<at::Tensor> parameters) : parameters_(std::move(parameters)) {}

  void enter() override;
  void leave(bool completed) override;

  // Of all those that are entered.
  static std::vector<at::Tensor> all_parameters();

 private:
  const std::vector<at::Tensor> parameters_;
};

}  // namespace lazyshard

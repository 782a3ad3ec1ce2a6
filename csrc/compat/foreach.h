#pragma once

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>

// Ops over lists, which take one kernel on CUDA if the tensors are alike.

namespace lazyshard::compat {

inline void copy_each(at::TensorList targets, at::TensorList sources) {
  if (!targets.empty()) {
    at::_foreach_copy_(targets, sources, /*non_blocking=*/true);
  }
}

inline std::vector<at::Tensor> norm_of_each(at::TensorList tensors, double order,
                                            c10::ScalarType dtype) {
  return tensors.empty() ? std::vector<at::Tensor>() : at::_foreach_norm(tensors, order, dtype);
}

}  // namespace lazyshard::compat

#pragma once

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>

#include <map>

// Ops over lists, which take one kernel on CUDA if the tensors are alike.

namespace lazyshard::compat {

// It groups them by their dtypes, since older kernels take a list's first for all.
inline void copy_each(at::TensorList targets, at::TensorList sources) {
  std::map<std::pair<c10::ScalarType, c10::ScalarType>, std::array<std::vector<at::Tensor>, 2>>
      groups;
  for (size_t index = 0; index < targets.size(); ++index) {
    auto& [to, from] = groups[{targets[index].scalar_type(), sources[index].scalar_type()}];
    to.push_back(targets[index]);
    from.push_back(sources[index]);
  }
  for (const auto& [dtypes, lists] : groups) {
    at::_foreach_copy_(lists[0], lists[1], /*non_blocking=*/true);
  }
}

inline std::vector<at::Tensor> norm_of_each(at::TensorList tensors, double order,
                                            c10::ScalarType dtype) {
  return tensors.empty() ? std::vector<at::Tensor>() : at::_foreach_norm(tensors, order, dtype);
}

}  // namespace lazyshard::compat

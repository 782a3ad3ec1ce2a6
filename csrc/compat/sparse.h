#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_unique.h>

namespace lazyshard::compat {

// The indices and values of a COO tensor, which need not be coalesced.
inline std::pair<at::Tensor, at::Tensor> sparse_terms(const at::Tensor& sparse) {
  return {sparse._indices(), sparse._values()};
}

// Each value once, in ascending order, and the place there of each element.
inline std::tuple<at::Tensor, at::Tensor> unique_and_places(const at::Tensor& values) {
  return at::_unique(values, /*sorted=*/true, /*return_inverse=*/true);
}

}  // namespace lazyshard::compat

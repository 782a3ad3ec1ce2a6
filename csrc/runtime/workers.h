#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

// Work on whole tensors that one rank does for all, such as a matrix optimizer's. In a round, the
// tensor at index i is that of rank i in the row. All of these are collective, in lockstep.

namespace lazyshard {

// How many tensors a round takes. Zero unless these suit it, and every rank `is_willing`.
int64_t count_workers(c10::ArrayRef<at::Tensor> tensors, bool is_willing);

// This rank's tensor, whole and plain, if the round has one for it.
std::optional<at::Tensor> gather_to_workers(c10::ArrayRef<at::Tensor> round);

// Sharded tensors like the round's, with the values that their workers give.
std::vector<at::Tensor> scatter_from_workers(c10::ArrayRef<at::Tensor> round,
                                             const std::optional<at::Tensor>& own);

}  // namespace lazyshard

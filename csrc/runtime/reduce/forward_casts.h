#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd {
struct Node;
}  // namespace torch::autograd

namespace lazyshard {

// The `param_dtype` with which a parameter was sharded, if any.
std::optional<c10::ScalarType> param_dtype_of(const at::Tensor& parameter);

// What a forward under mixed precision sees in place of a sharded parameter: a lazy cast that
// follows it, and whose gradient reaches the buckets without being widened. See Note [Lazy casts].
// Its dtype is by default the `param_dtype`. A tensor that needs no such cast is returned as it is.
at::Tensor make_forward_cast(const at::Tensor& parameter, std::optional<c10::ScalarType> wish);

// Gives `cast`, which has no history yet, that of such a cast of `parameter`.
void attach_forward_cast(const at::Tensor& cast, const at::Tensor& parameter);

// The parameter's accumulator, if `node` is the backward of such a cast and has no hook. Else
// `node`.
torch::autograd::Node& past_forward_cast(torch::autograd::Node& node);

}  // namespace lazyshard

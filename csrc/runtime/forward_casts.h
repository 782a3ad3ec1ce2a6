#pragma once

#include <ATen/core/Tensor.h>

namespace lazyshard {

// What a forward under mixed precision sees in place of a sharded parameter: a lazy cast that
// follows it, and whose gradient reaches the buckets without being widened. See Note [Lazy casts].
at::Tensor cast_for_forward(const at::Tensor& parameter, c10::ScalarType dtype);

}  // namespace lazyshard

#pragma once

#include "csrc/runtime/team.h"

// Single tensors into and out of their sharded form.

namespace lazyshard {

// A plain tensor with the value of a sharded one. A read.
at::Tensor plain_copy(const at::Tensor& sharded);

// An alias of this rank's elements, in the shape of its chunk if it has a spec. Edits through it
// are noticed only if it is `watched`.
at::Tensor local_elements(const at::Tensor& sharded, bool watched);

// A write that leaves the values to the caller, who fills local_elements before the scope ends.
void overwrite_locally(const at::Tensor& sharded);

// Collective. Writes the first rank's `plain` to the whole view `sharded`.
void write_from_first(const at::Tensor& sharded, const at::Tensor& plain);

// A sharded tensor laid out as `like`, from this rank's elements. A write.
at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op);

// `tensor.data = value` for a sharded tensor, which stays sharded. Its old aliases keep the old
// value.
void assign_data(const at::Tensor& tensor, const at::Tensor& value);

// Makes `tensor` and its gradient plain, in place; or the gradient alone.
void unshard_in_place(const at::Tensor& tensor);
void unshard_gradient(const at::Tensor& tensor);

// Shards optimizer state that has its sharded parameter's shape, and undoes that for a plain one.
void match_state(const at::Tensor& parameter, const at::Tensor& state);

}  // namespace lazyshard

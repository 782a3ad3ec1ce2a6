#pragma once

#include "csrc/runtime/team.h"

// Single tensors into and out of their sharded form.

namespace lazyshard {

// A plain tensor with the value of a sharded one. A read.
at::Tensor plain_copy(const at::Tensor& sharded);

// An alias of this rank's elements.
at::Tensor local_elements(ShardedStorage& storage);

// A sharded tensor of which each rank keeps its part of its own `plain`. A write.
at::Tensor keep_own_part(Team& team, const at::Tensor& plain, std::string name,
                         std::shared_ptr<Counters> counters);

// A sharded tensor laid out as `like`, from this rank's elements. A write.
at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op);

// `tensor.data = value` for a sharded tensor, which stays sharded. Its old aliases keep the old
// value.
void assign_data(const at::Tensor& tensor, const at::Tensor& value);

// Makes `tensor` and its gradient plain, in place.
void unshard_in_place(const at::Tensor& tensor);

// Shards optimizer state that has its sharded parameter's shape, and undoes that for a plain one.
void match_state(const at::Tensor& parameter, const at::Tensor& state);

}  // namespace lazyshard

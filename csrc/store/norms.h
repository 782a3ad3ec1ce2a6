#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "csrc/control/channel.h"
#include "csrc/store/stored_shard.h"

namespace lazyshard {

// The vector norm of a flat tensor. An empty one gets the value that combine_norms ignores.
at::Tensor partial_norm(const at::Tensor& part, double order);

// The norm of two runs of elements together, from the norm of each.
double combine_norms(double a, double b, double order);

// Collective. The whole tensors' norms.
std::vector<double> all_reduce_norms(Channel& channel, StoredShards shards, double order);

}  // namespace lazyshard

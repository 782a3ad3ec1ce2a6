#pragma once

#include <map>

#include "csrc/runtime/context.h"

// Questions about sharded tensors. They change nothing and involve no other rank.

namespace lazyshard {

// The fields of lazyshard.Stats, for the models that `tensors` belong to.
std::map<std::string, int64_t> stats_of(c10::ArrayRef<at::Tensor> tensors);

// Each unit that holds one of `tensors`, in three lists.
struct UnitList {
  std::vector<std::string> names;
  std::vector<std::string> transports;
  std::vector<int64_t> gathered_bytes;
};
UnitList units_of(c10::ArrayRef<at::Tensor> tensors);

// Which elements this rank has: the dimension of the split or -1, and where its chunk or run
// starts. Empty if that cannot be said in the terms of `tensor`, which is some other view.
std::vector<int64_t> local_place(const at::Tensor& tensor);

// The global ranks of the row that splits a tensor.
std::vector<int64_t> row_of(const ShardedStorage& storage);
// The same for those that hold copies of this rank's part.
std::vector<int64_t> column_of(const ShardedStorage& storage);
// Whether the last collective backward gave any of them a gradient, on any rank. Also if none is
// sharded, since only those are watched.
bool were_reached(c10::ArrayRef<at::Tensor> parameters);

// Whether this is the first rank of its mesh.
bool is_first_rank(const ShardedStorage& storage);
// How many ranks its mesh has.
int64_t count_ranks(const ShardedStorage& storage);

}  // namespace lazyshard

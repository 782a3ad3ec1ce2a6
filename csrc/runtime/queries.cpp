#include "csrc/runtime/queries.h"

#include <unordered_set>

#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

std::vector<int64_t> ranks_on(const Channel& channel) {
  std::vector<int64_t> ranks;
  ranks.reserve(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    ranks.push_back(channel.global_rank(rank));
  }
  return ranks;
}

}  // namespace

std::map<std::string, int64_t> stats_of(c10::ArrayRef<at::Tensor> tensors) {
  std::map<std::string, int64_t> stats{
      {"shard_bytes", 0}, {"control_messages", 0}, {"arena_bytes", 0}, {"private_bytes", 0}};
  std::unordered_set<const void*> seen;
  std::vector<const Counters*> models;
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = source_of(tensor);
    if (storage == nullptr || !seen.insert(storage).second) {
      continue;
    }
    Runtime& runtime = Runtime::of(*storage);
    const ShardMeta& meta = storage->meta();
    stats["shard_bytes"] += meta.layout.length(runtime.channel.rank()) * meta.itemsize();
    const GradState& grad = storage->shard().grad;
    if (tensor.is_leaf() && tensor.grad().defined() && is_ordinary(tensor.grad()) &&
        ShardedStorage::of(tensor.grad()) == nullptr &&
        (grad.unsynced || grad.restored != tensor.grad().unsafeGetTensorImpl())) {
      stats["private_bytes"] += tensor.grad().numel() * tensor.grad().element_size();
    }
    if (seen.insert(&runtime).second) {
      stats["arena_bytes"] += runtime.transports.arena_bytes();
      for (const Channel* channel : runtime.mesh.channels()) {
        stats["control_messages"] += channel->control_messages();
      }
    }
    if (seen.insert(storage->counters().get()).second) {
      models.push_back(storage->counters().get());
      stats["private_bytes"] += runtime.privates.count_bytes(*models.back());
    }
  }
  const auto add = [&](const char* name, const std::atomic<int64_t> Counters::*counter) {
    int64_t& sum = stats[name];
    for (const Counters* model : models) {
      sum += model->*counter;
    }
  };
  add("window_bytes", &Counters::window_bytes);
  add("gathered_bytes", &Counters::gathered_bytes);
  add("peak_gathered_bytes", &Counters::peak_gathered_bytes);
  add("gathers", &Counters::gathers);
  add("planned_gathers", &Counters::planned_gathers);
  add("prefetched_gathers", &Counters::prefetched_gathers);
  add("gather_wait_ns", &Counters::gather_wait_ns);
  add("reduction_wait_ns", &Counters::reduction_wait_ns);
  add("received_bytes", &Counters::received_bytes);
  add("row_reads", &Counters::row_reads);
  add("requests", &Counters::requests);
  add("reductions", &Counters::reductions);
  return stats;
}

UnitList units_of(c10::ArrayRef<at::Tensor> tensors) {
  UnitList units;
  std::unordered_set<const Unit*> seen{nullptr};
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = source_of(tensor);
    const Unit* unit = storage != nullptr ? storage->shard().gather.unit : nullptr;
    if (seen.insert(unit).second) {
      units.names.push_back(unit->name);
      units.transports.emplace_back(unit->transport->traits.name);
      units.gathered_bytes.push_back(unit->layout.bytes);
    }
  }
  return units;
}

std::vector<int64_t> local_place(const at::Tensor& tensor) {
  if (!is_whole_view(tensor)) {
    return {};
  }
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const ChunkLayout& layout = storage.meta().layout;
  const int64_t begin = layout.begin(storage.context().rank());
  const ChunkLayout::Split* split = layout.split();
  if (split == nullptr) {
    return {-1, begin};
  }
  if (tensor.sizes() != split->sizes || tensor.strides() != split->strides) {
    return {};
  }
  return {split->spec.dim, begin / (split->outer * split->inner)};
}

std::vector<int64_t> row_of(const ShardedStorage& storage) {
  return ranks_on(Runtime::of(storage).channel);
}

std::vector<int64_t> column_of(const ShardedStorage& storage) {
  return ranks_on(Runtime::of(storage).mesh.replicate_dim());
}

bool were_reached(c10::ArrayRef<at::Tensor> parameters) {
  bool any_sharded = false;
  for (const at::Tensor& parameter : parameters) {
    if (const ShardedStorage* storage = ShardedStorage::of(parameter)) {
      any_sharded = true;
      if (storage->shard().grad.was_reached) {
        return true;
      }
    }
  }
  return !any_sharded;
}

bool is_first_rank(const ShardedStorage& storage) { return Runtime::of(storage).mesh.is_first(); }

int64_t count_ranks(const ShardedStorage& storage) { return Runtime::of(storage).mesh.size(); }

}  // namespace lazyshard

#include "dispatch/fallback.h"

#include <ATen/ops/empty.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/casts.h"
#include "dispatch/gathered.h"
#include "dispatch/lists.h"
#include "dispatch/on_shards.h"
#include "dispatch/reductions.h"

namespace lazyshard {
namespace {

struct Census {
  int sharded = 0;
  bool casts = false;
  bool unfilled = false;
  bool in_scope = false;
  bool writes = false;
  bool writes_whole_tensor = false;  // A written operand that is not elementwise.
};

Census take_census(const Call& call) {
  Census census;
  call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
    census.casts = census.casts || CastStorage::of(tensor) != nullptr;
    if (const ShardedStorage* storage = ShardedStorage::of(tensor)) {
      ++census.sharded;
      census.unfilled =
          census.unfilled || storage->shard().unfilled || storage->shard().follows_origin;
      census.in_scope = census.in_scope || Team::of(*storage).in_scope();
      census.writes = census.writes || call.writes(spec);
      census.writes_whole_tensor =
          census.writes_whole_tensor || (call.writes(spec) && !spec.elementwise);
    }
  });
  return census;
}

bool is_stored_with(const ShardedStorage& a, const ShardedStorage& b) {
  return &a.owner() == &b.owner() && a.shard().offloaded == b.shard().offloaded;
}

// The items that `anchor` finds fit to run on shards, as far as they are stored with the first.
template <typename Anchor>
std::vector<int64_t> items_on_shards(const Call& call, std::vector<at::Tensor>& anchors,
                                     Anchor anchor) {
  std::vector<int64_t> items;
  for (size_t item = 0; item < item_count(call); ++item) {
    at::Tensor found = anchor(call, item);
    const ShardedStorage* storage = ShardedStorage::of(found);
    if (storage != nullptr &&
        (anchors.empty() || is_stored_with(*storage, *ShardedStorage::of(anchors[0])))) {
      anchors.push_back(std::move(found));
      items.push_back(static_cast<int64_t>(item));
    }
  }
  return items;
}

// True if the call was dealt with, whole or in parts.
bool try_without_gathering(const Call& call, const Census& census) {
  const Rule& rule = call.rule;
  const bool may_run_on_shards = rule.kind == Kind::kReduction || census.writes || census.in_scope;
  if (!(may_run_on_shards || rule.per_item) || !lists_match(call)) {
    return false;
  }
  std::vector<at::Tensor> anchors;
  std::vector<int64_t> items;
  if (rule.kind == Kind::kReduction) {
    if (try_reduce_on_shards(call)) {
      return true;
    }
    if (rule.per_item) {
      items = items_on_shards(call, anchors, [](const Call& call, size_t item) {
        return call.argument(0).toListRef()[item].toTensor();
      });
      items.resize(items.size() == item_count(call) ? 0 : items.size());
    }
  } else if ((rule.kind == Kind::kPointwise || rule.kind == Kind::kMetadata) &&
             !census.writes_whole_tensor) {
    items = items_on_shards(call, anchors, anchor_of);
    if (items.size() == item_count(call)) {
      run_on_shards(call, anchors);
      return true;
    }
  }
  const auto is_list = [](const c10::Argument& output) {
    return output.type()->kind() == c10::TypeKind::ListType;
  };
  if (item_count(call) > 1 && std::ranges::all_of(rule.schema->returns(), is_list)) {
    run_in_parts(call, items, run_sharded);
    return true;
  }
  return false;
}

void resize(const Call& call) {
  const at::Tensor self = call.argument(0).toTensor();
  const c10::IValue& shape = call.argument(1);
  const ShardedStorage* storage = ShardedStorage::of(self);
  if (storage != nullptr) {
    const int64_t numel =
        shape.isTensor() ? shape.toTensor().numel() : c10::multiply_integers(shape.toIntVector());
    TORCH_CHECK(
        (self.storage_offset() + numel) * self.element_size() <= storage->shard().whole_bytes() ||
            numel == 0,
        "lazyshard: rank ", Team::of(*storage).job_rank(), " cannot grow ", storage->shard().name,
        " in place, since it is sharded. Assign a larger tensor to its .data instead.");
  }
  run_pinned(call);
}

// The kernel compares data pointers, so it is kept away from sharded storages.
void set_storage(const Call& call) {
  const at::Tensor self = call.argument(0).toTensor();
  const c10::IValue source = call.named("source");
  if (source.isTensor() && ShardedStorage::of(source.toTensor()) != nullptr) {
    TORCH_CHECK(self.options().type_equal(source.toTensor().options()),
                "set_ needs a source of type ", self.toString(), ", not ",
                source.toTensor().toString());
    rebind(self, source.toTensor());
    call.finish({self});
    return;
  }
  Stack stack = call.arguments();
  {
    const NoDispatchGuard hidden;
    stack[0] = at::empty({0}, self.options());
  }
  call.run_on(stack);
  rebind(self, stack[0].toTensor());
  call.finish(std::move(stack));
}

// Gathered data is recorded on the streams that read it anyway, so this concerns the shard.
void record_stream(const Call& call) {
  const ShardedStorage* storage = ShardedStorage::of(call.argument(0).toTensor());
  if (storage != nullptr && !storage->shard().offloaded) {
    const auto held = Team::of(*storage).lock();
    const NoDispatchGuard hidden;
    storage->shard().now.data.record_stream(call.argument(1).toStream());
  }
  call.finish({});
}

// Module.to_empty assigns this to `.data`, where the ranks' garbage would count as a difference.
void blank_if_empty(const Call& call) {
  if (call.rule.name == "aten::empty_like") {
    const NoDispatchGuard hidden;
    if (const at::Tensor& result = call.results().front().toTensor(); is_ordinary(result)) {
      result.zero_();
    }
  }
}

// Refuses a read of what has never been filled, and returns what the op is about to fill.
std::vector<at::Tensor> check_unfilled(const Call& call) {
  std::vector<at::Tensor> filled;
  call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
    if (ShardedStorage::of(tensor) != nullptr) {
      call.rule.overwrites&& call.writes(spec) ? filled.push_back(tensor) : check_filled(tensor);
    }
  });
  return filled;
}

void run_by_kind(const Call& call, const Census& census) {
  const Rule& rule = call.rule;
  std::vector<Pin> casts;
  if (census.casts && rule.kind != Kind::kView && rule.kind != Kind::kMetadata) {
    casts = resolve_casts(
        call, /*may_keep=*/rule.kind == Kind::kSet || rule.kind == Kind::kCommunication);
  }
  if (census.sharded == 0 || rule.kind == Kind::kView) {
    call.run();
    for (const c10::IValue& result : call.results()) {
      Call::for_each_in(result, restore_key);
    }
  } else if (rule.kind == Kind::kSet) {
    set_storage(call);
  } else if (rule.kind == Kind::kMetadata) {
    if (!rule.ignores_input || !try_without_gathering(call, census)) {
      call.run();
      blank_if_empty(call);
    }
  } else if (rule.kind == Kind::kResize) {
    resize(call);
  } else if (rule.kind == Kind::kCommunication) {
    run_on_copies(call, Copy::kAll);
  } else if (rule.kind == Kind::kConcatenation && census.sharded > 2) {
    concatenate_in_turn(call);
  } else if (try_cast_lazily(call) || try_without_gathering(call, census)) {
    return;
  } else if (census.writes) {
    run_on_copies(call, Copy::kWritten);
  } else {
    run_pinned(call);
  }
}

}  // namespace

void run_sharded(const Call& call) {
  const Census census = take_census(call);
  const Kind kind = call.rule.kind;
  if (kind == Kind::kRecordStream && (census.sharded > 0 || census.casts)) {
    record_stream(call);
  } else if (census.unfilled && kind != Kind::kView && kind != Kind::kMetadata &&
             kind != Kind::kSet && kind != Kind::kResize) {
    const std::vector<at::Tensor> filled = check_unfilled(call);
    run_by_kind(call, census);
    std::ranges::for_each(filled, note_filled);
  } else {
    run_by_kind(call, census);
  }
}

void run_above_key(const Call& call) {
  resolve_casts(call, /*may_keep=*/true);
  if (take_census(call).sharded == 0) {
    call.run();
  } else {
    check_unfilled(call);
    run_on_copies(call, Copy::kAll);
  }
}

}  // namespace lazyshard

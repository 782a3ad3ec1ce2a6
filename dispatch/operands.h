#pragma once

#include "csrc/runtime/initialization.h"
#include "dispatch/call.h"

namespace lazyshard {

// What one pass over a call's tensors finds.
struct Operands {
  explicit Operands(const Call& call) {
    call.for_each_tensor([&](const TensorArgument& argument, const at::Tensor& tensor) {
      casts = casts || CastStorage::of(tensor) != nullptr;
      if (const ShardedStorage* source = source_of(tensor); source != nullptr && !in_part) {
        const ShardMeta& meta = source->meta();
        in_part = meta.whole_bytes() > RowUse::kSmallest &&
                  (call.rule.lookup || tensor.numel() * RowUse::kShare < meta.layout.numel());
      }
      if (const ShardedStorage* storage = ShardedStorage::of(tensor)) {
        ++sharded;
        may_be_uninitialized = may_be_uninitialized || needs_init_check(*storage);
        in_scope = in_scope || storage->context().in_scope();
        writes = writes || call.writes(argument);
        writes_private = writes_private || (argument.written && storage->is_private());
        writes_whole_tensor =
            writes_whole_tensor || (call.writes(argument) && !argument.elementwise);
      }
    });
  }

  int sharded = 0;
  bool casts = false;    // Lazy ones.
  bool in_part = false;  // It may need only a small part of a large one of either kind.
  // These concern the sharded ones.
  bool may_be_uninitialized = false;
  bool in_scope = false;
  bool writes = false;
  bool writes_private = false;
  bool writes_whole_tensor = false;  // A written operand that is not elementwise.
};

}  // namespace lazyshard

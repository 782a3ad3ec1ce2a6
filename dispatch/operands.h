#pragma once

#include "csrc/runtime/initialization.h"
#include "dispatch/call.h"

namespace lazyshard {

// What one pass over a call's tensors finds.
struct Operands {
  explicit Operands(const Call& call) {
    call.for_each_tensor([&](const TensorArgument& argument, const at::Tensor& tensor) {
      casts = casts || CastStorage::of(tensor) != nullptr;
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
  bool casts = false;  // Lazy ones.
  // These concern the sharded ones.
  bool may_be_uninitialized = false;
  bool in_scope = false;
  bool writes = false;
  bool writes_private = false;
  bool writes_whole_tensor = false;  // A written operand that is not elementwise.
};

}  // namespace lazyshard

#include "dispatch/on_shards.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/initialization.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/lists.h"
#include "dispatch/operand_hashes.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {
namespace {

// Null for an absent operand: None, or an empty list such as the maxima of Adam without amsgrad.
const at::Tensor* item_of(const c10::IValue& value, size_t item) {
  const c10::IValue* found = &value;
  if (value.isList()) {
    found = value.toListRef().empty() ? nullptr : &value.toListRef()[item];
  }
  return found != nullptr && found->isTensor() && found->toTensor().defined() ? &found->toTensor()
                                                                              : nullptr;
}

// What an operand that does not line up with the anchor contributes to this rank's elements.
at::Tensor sliced_to(const at::Tensor& operand, const at::Tensor& anchor, OperandHashes& operands,
                     size_t item, bool may_start) {
  at::Tensor plain = ShardedStorage::of(operand) != nullptr ? plain_copy(operand) : operand;
  const ShardedStorage& storage = *ShardedStorage::of(anchor);
  if (plain.dim() == 0 && !(may_start && is_starting(storage))) {
    operands.add(item, plain);
    return plain;
  }
  return own_part(storage, flatten_like(plain, anchor), storage.meta().layout, operands, item);
}

// Replaces each elementwise operand with `replace(operand, its item, whether it is written)`.
template <typename Replace>
void map_elementwise(const Rule& rule, Stack& stack, Replace replace) {
  for (const TensorArgument& spec : rule.tensors) {
    if (spec.elementwise) {
      size_t item = 0;
      stack[spec.index] = map_tensors(stack[spec.index], [&](const at::Tensor& tensor) {
        const size_t own = item++;
        return tensor.defined() ? replace(tensor, own, spec.written) : tensor;
      });
    }
  }
}

// Offloaded shards are on the host, so the op runs there, and its other operands come to it.
void run_on_host(const Rule& rule, Stack& stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // On the device and on the host.
  for (const TensorArgument& spec : rule.tensors) {
    stack[spec.index] = map_tensors(stack[spec.index], [&](const at::Tensor& tensor) {
      if (!tensor.defined() || tensor.is_cpu()) {
        return tensor;
      }
      return spec.written ? written.emplace_back(tensor, tensor.cpu()).second : tensor.cpu();
    });
  }
  if (const std::optional<size_t> device = rule.find("device")) {
    stack[*device] = c10::Device(at::kCPU);
  }
  if (const std::optional<size_t> non_blocking = rule.find("non_blocking")) {
    stack[*non_blocking] = false;
  }
  rule.op.callBoxed(stack);
  for (const auto& [tensor, host] : written) {
    tensor.copy_(host);
  }
}

// The operand that decides how one item is split among the ranks. Undefined if that item cannot run
// on shards.
at::Tensor anchor_of(const Call& call, size_t item) {
  c10::SmallVector<std::pair<const at::Tensor*, bool>, 6> operands;
  const at::Tensor* anchor = nullptr;
  bool writes = false;
  for (const TensorArgument& spec : call.rule.tensors) {
    const at::Tensor* tensor =
        spec.elementwise ? item_of(call.argument(spec.index), item) : nullptr;
    if (tensor != nullptr) {
      operands.emplace_back(tensor, spec.written);
      if (spec.written ? !writes : anchor == nullptr && ShardedStorage::of(*tensor) != nullptr) {
        anchor = tensor;
      }
      writes = writes || spec.written;
    }
  }
  if (anchor == nullptr || !lines_up(*anchor, *anchor)) {
    return {};
  }
  if (!writes &&
      !(ShardedStorage::of(*anchor)->context().in_scope() && keeps_placement(call, *anchor))) {
    return {};
  }
  for (const auto& [tensor, written] : operands) {
    const bool fits =
        lines_up(*tensor, *anchor) ||
        // A plain array may differ between ranks, and then so must a read's result.
        (!written && (writes || tensor->dim() == 0) && is_ordinary(*tensor) && !tensor->is_meta() &&
         !same_storage(*tensor, *anchor) && at::is_expandable_to(tensor->sizes(), anchor->sizes()));
    // A scalar's shard has a dimension, which would change type promotion.
    const bool promotes_alike = writes || anchor->dim() > 0 || tensor->dtype() == anchor->dtype();
    if (!fits || !promotes_alike) {
      return {};
    }
  }
  // An out= argument has its inputs' shape, and may not be what they are broadcast to.
  const bool is_out = writes && !call.rule.tensors.front().written;
  const auto has_shape = [&](const auto& operand) {
    return !operand.second && operand.first->sizes() == anchor->sizes();
  };
  return !is_out || std::ranges::any_of(operands, has_shape) ? *anchor : at::Tensor();
}

// There is an anchor for each item, and all are stored together. False, with nothing done, if the
// other ranks are not making the same call.
bool run_on_shards(const Call& call, std::span<const at::Tensor> anchors) {
  const Rule& rule = call.rule;
  const NoDispatchGuard hidden;
  ShardingContext& context = ShardedStorage::of(anchors.front())->context();

  // Reads come first: they need the versions from before the write.
  Stack stack = call.arguments();
  OperandHashes operands(anchors.size());
  if (rule.overwrites) {
    operands.replace();
  }
  add_numbers(call, operands);
  map_elementwise(rule, stack, [&](const at::Tensor& tensor, size_t item, bool written) {
    if (!lines_up(tensor, anchors[item])) {
      return sliced_to(tensor, anchors[item], operands, item, rule.name == "aten::copy_");
    }
    if (!(written && rule.overwrites)) {
      add_sharded(tensor, operands, item);
    }
    return tensor;
  });
  std::vector<ShardedStorage*> targets;
  for (const TensorArgument& spec : rule.tensors) {
    if (!spec.elementwise) {
      stack[spec.index] = map_tensors(stack[spec.index], [&](const at::Tensor& tensor) {
        at::Tensor plain = ShardedStorage::of(tensor) != nullptr ? plain_copy(tensor) : tensor;
        // A fused optimizer's step counts would cost a kernel, and follow from the steps.
        if (plain.defined() && !spec.written &&
            (plain.is_cpu() || !call.argument(spec.index).isList())) {
          operands.add_to_all(plain);
        }
        return plain;
      });
    } else if (spec.written) {
      Call::for_each_in(stack[spec.index], [&](const at::Tensor& tensor) {
        targets.push_back(ShardedStorage::of(tensor));
      });
    }
  }
  std::vector<ShardedStorage*> sources;
  if (targets.empty()) {
    std::ranges::transform(anchors, std::back_inserter(sources), ShardedStorage::of);
  }
  if (!context.agrees_on(targets.empty() ? sources : targets, rule.name, operands,
                         /*scales=*/rule.overflow_flag || are_operands_vouched_for())) {
    return false;
  }
  call.count_writes();
  if (const std::optional<size_t> format = rule.find("memory_format")) {
    stack[*format] = c10::IValue();
  }

  const auto run = [&] {
    map_elementwise(rule, stack, [](const at::Tensor& tensor, size_t /*item*/, bool /*written*/) {
      const ShardedStorage* storage = ShardedStorage::of(tensor);
      return storage != nullptr ? storage->local_data() : tensor;
    });
    if (ShardedStorage::of(anchors.front())->meta().offloaded) {
      run_on_host(rule, stack);
    } else {
      call.run_on(stack);
    }
  };
  if (targets.empty()) {
    run();
    int64_t bytes = 0;
    for (c10::IValue& result : stack) {
      size_t item = 0;
      result = map_tensors(result, [&](const at::Tensor& local) {
        const size_t own = item++;
        bytes += sources[own]->meta().layout.chunk() * local.element_size();
        return from_local(local, anchors[own], rule.name, operands, own);
      });
    }
    context.count_temporaries(bytes);
  } else {
    context.write(targets, rule.name, operands, run);
  }
  if (rule.overflow_flag) {
    const at::Tensor& flag = call.argument(*rule.overflow_flag).toTensor();
    flag.fill_(context.max_over_ranks(rule.name, flag.item<float>()));
  }
  call.finish(std::move(stack));
  return true;
}

// zero_grad(set_to_none=False). See Note [Private tensors].
bool try_zero_gradients(const Call& call) {
  bool suits = true;
  call.for_each_tensor([&](const TensorArgument&, const at::Tensor& tensor) {
    suits = suits && is_whole_view(tensor) && ShardedStorage::of(tensor)->is_gradient() &&
            !ShardedStorage::of(tensor)->context().in_lockstep();
  });
  if (suits) {
    call.for_each_tensor([](const TensorArgument&, const at::Tensor& tensor) {
      ShardedStorage& storage = *ShardedStorage::of(tensor);
      storage.context().write_privately(storage, at::Tensor(), /*was_offered=*/false);
    });
    call.count_writes();
    call.finish(Stack(call.rule.schema->returns().size()));
  }
  return suits;
}

}  // namespace

bool keeps_placement(const Call& call, const at::Tensor& anchor) {
  const c10::IValue format = call.named("memory_format");
  const c10::IValue device = call.named("device");
  const c10::IValue layout = call.named("layout");
  const c10::IValue pinned = call.named("pin_memory");
  return (format.isNone() || format.toMemoryFormat() == at::MemoryFormat::Preserve ||
          anchor.is_contiguous(format.toMemoryFormat())) &&
         (device.isNone() || device.toDevice() == anchor.device() ||
          device.toDevice() == anchor.device().type()) &&
         (layout.isNone() || layout.toLayout() == at::kStrided) &&
         (pinned.isNone() || !pinned.toBool());
}

bool try_on_shards(const Call& call, const Operands& operands) {
  if (!(operands.writes || operands.in_scope || call.rule.per_item) || !lists_match(call)) {
    return false;
  }
  if (call.rule.zeroes && try_zero_gradients(call)) {
    return true;
  }
  if (operands.writes_private) {
    call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
      if (ShardedStorage* storage = ShardedStorage::of(tensor);
          storage != nullptr && spec.written) {
        storage->context().share_zeros(storage);
      }
    });
  }
  const Anchors anchors = operands.writes_whole_tensor ? Anchors() : find_anchors(call, anchor_of);
  if (anchors.items.size() < item_count(call)) {
    return try_in_parts(call, anchors.items);
  }
  // Of a list, some items may still be every rank's.
  if (run_on_shards(call, anchors.tensors) || try_in_parts(call, {})) {
    return true;
  }
  if (operands.writes) {
    run_on_copies(call, Copy::kWrittenAlone);
  }
  return operands.writes;
}

}  // namespace lazyshard

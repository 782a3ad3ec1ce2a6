#include "dispatch/lists.h"

#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>

#include "csrc/device/no_dispatch_guard.h"
#include "dispatch/run.h"

namespace lazyshard {
namespace {

Stack arguments_for(const Call& call, const std::vector<int64_t>& items) {
  Stack stack = call.arguments();
  for (c10::IValue& value : stack) {
    if (value.isList() && !value.toListRef().empty()) {
      c10::impl::GenericList some(value.toList().elementType());
      for (const int64_t item : items) {
        some.push_back(value.toListRef()[item]);
      }
      value = some;
    }
  }
  if (const auto scalars = call.rule.find("scalars"); scalars && stack[*scalars].isTensor()) {
    const NoDispatchGuard hidden;
    stack[*scalars] = at::index_select(stack[*scalars].toTensor(), 0, at::tensor(items));
  }
  return stack;
}

}  // namespace

size_t item_count(const Call& call) {
  return call.rule.per_item ? call.argument(0).toListRef().size() : 1;
}

bool lists_match(const Call& call) {
  if (!call.rule.per_item) {
    return true;
  }
  for (size_t index = 0; index < call.rule.schema->arguments().size(); ++index) {
    const c10::IValue& value = call.argument(index);
    if (value.isList() && !value.toListRef().empty() &&
        value.toListRef().size() != item_count(call)) {
      return false;
    }
  }
  return item_count(call) > 0;
}

Anchors find_anchors(const Call& call, at::Tensor (*anchor_of)(const Call&, size_t item)) {
  Anchors anchors;
  for (size_t item = 0; item < item_count(call); ++item) {
    at::Tensor found = anchor_of(call, item);
    const ShardedStorage* storage = ShardedStorage::of(found);
    if (storage != nullptr && (anchors.items.empty() ||
                               storage->is_stored_with(*ShardedStorage::of(anchors.tensors[0])))) {
      anchors.items.push_back(static_cast<int64_t>(item));
      anchors.tensors.push_back(std::move(found));
    }
  }
  return anchors;
}

bool try_in_parts(const Call& call, const std::vector<int64_t>& together) {
  const size_t count = item_count(call);
  const auto is_list = [](const c10::Argument& output) {
    return output.type()->kind() == c10::TypeKind::ListType;
  };
  if (count < 2 || !std::ranges::all_of(call.rule.schema->returns(), is_list)) {
    return false;
  }
  std::vector<std::vector<at::Tensor>> outputs(call.rule.schema->returns().size(),
                                               std::vector<at::Tensor>(count));
  const auto run_part = [&](const std::vector<int64_t>& items) {
    Stack stack = arguments_for(call, items);
    run_sharded(call.with(stack));
    for (size_t output = 0; output < outputs.size(); ++output) {
      for (size_t index = 0; index < items.size(); ++index) {
        outputs[output][items[index]] = stack[output].toListRef()[index].toTensor();
      }
    }
  };
  for (int64_t item = 0; item < static_cast<int64_t>(count); ++item) {
    if (!std::ranges::binary_search(together, item)) {
      run_part({item});
    } else if (item == together.front()) {
      run_part(together);
    }
  }
  call.finish({outputs.begin(), outputs.end()});
  return true;
}

}  // namespace lazyshard

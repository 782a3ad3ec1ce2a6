#include "dispatch/lists.h"

#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>

#include "csrc/device/no_dispatch_guard.h"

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
  for (size_t index = 0; call.rule.per_item && index < call.rule.schema->arguments().size();
       ++index) {
    const c10::IValue& value = call.argument(index);
    if (value.isList() && !value.toListRef().empty() &&
        value.toListRef().size() != item_count(call)) {
      return false;
    }
  }
  return item_count(call) > 0;
}

void run_in_parts(const Call& call, const std::vector<int64_t>& together,
                  void (*run)(const Call&)) {
  const size_t count = item_count(call);
  std::vector<std::vector<at::Tensor>> outputs(call.rule.schema->returns().size(),
                                               std::vector<at::Tensor>(count));
  const auto run_part = [&](const std::vector<int64_t>& items) {
    Stack stack = arguments_for(call, items);
    run(call.with(stack));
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
}

}  // namespace lazyshard

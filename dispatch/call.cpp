#include "dispatch/call.h"

namespace lazyshard {

c10::IValue Call::named(std::string_view name) const {
  const std::optional<size_t> index = rule.find(name);
  return index ? argument(*index) : c10::IValue();
}

bool Call::writes(const TensorArgument& spec) const {
  if (!spec.written || !rule.writes_only_if || rule.schema->arguments()[spec.index].is_out()) {
    return spec.written;
  }
  return argument(*rule.writes_only_if).toBool();
}

void Call::count_writes() const {
  if (rule.name.starts_with("aten::_foreach_")) {
    for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
      if (spec.written && ShardedStorage::of(tensor) != nullptr && !tensor.is_inference()) {
        tensor.unsafeGetTensorImpl()->bump_version();
      }
    });
  }
}

void Call::finish(Stack results) const {
  const auto& returns = rule.schema->returns();
  for (size_t index = 0; index < returns.size(); ++index) {
    const c10::AliasInfo* alias = returns[index].alias_info();
    for (const TensorArgument& spec : rule.tensors) {
      const c10::AliasInfo* source = rule.schema->arguments()[spec.index].alias_info();
      if (alias != nullptr && alias->isWrite() && source != nullptr && *source == *alias) {
        results[index] = argument(spec.index);
      }
    }
  }
  stack_.resize(base_);
  std::ranges::move(results, std::back_inserter(stack_));
}

c10::intrusive_ptr<c10d::Work> work_in(const c10::IValue& value) {
  const bool is_work = value.isCustomClass() &&
                       value.type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::Work>>();
  return is_work ? value.toCustomClass<c10d::Work>() : nullptr;
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) {
    return replace(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    list.push_back(map_tensors(item, replace));
  }
  return list;
}

}  // namespace lazyshard

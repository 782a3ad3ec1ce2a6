#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <bit>

#include "csrc/compat/foreach.h"
#include "csrc/device/no_dispatch_guard.h"
#include "dispatch/handlers/handlers.h"
#include "dispatch/lists.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {
namespace {

bool covers_every_dim(const c10::IValue& dims, const at::Tensor& tensor) {
  if (dims.isNone() || dims.toListRef().empty()) {
    return true;
  }
  std::vector<bool> covered(tensor.dim());
  for (const int64_t dim : dims.toIntVector()) {
    if (dim < -tensor.dim() || dim >= tensor.dim()) {
      return false;
    }
    covered[dim < 0 ? dim + tensor.dim() : dim] = true;
  }
  return std::ssize(dims.toListRef()) == tensor.dim() && std::ranges::count(covered, false) == 0;
}

// Reduces whole sharded tensors to one number each from the owners' partial results, so that only
// numbers move. False, with nothing done, if the call is not of that form.
bool try_reduce_on_shards(const Call& call) {
  const Rule& rule = call.rule;
  const c10::IValue dtype = call.named("dtype");
  std::vector<at::Tensor> inputs;
  Call::for_each_in(call.argument(0), [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  const auto suits = [&](const at::Tensor& tensor) {
    const c10::ScalarType own = tensor.scalar_type();
    return lines_up(tensor, tensor) && tensor.is_floating_point() && tensor.element_size() > 1 &&
           tensor.numel() > 0 &&
           &ShardedStorage::of(tensor)->context() == &ShardedStorage::of(inputs[0])->context() &&
           (dtype.isNone() || dtype.toScalarType() == own ||
            dtype.toScalarType() == at::toOpMathType(own)) &&
           covers_every_dim(call.named("dim"), tensor);
  };
  const c10::IValue order = call.named("ord");
  if (rule.tensors.size() != 1 || order.isComplexDouble() || !std::ranges::all_of(inputs, suits)) {
    return false;
  }
  ShardingContext& context = ShardedStorage::of(inputs[0])->context();
  const NoDispatchGuard hidden;
  std::vector<ShardedStorage*> storages;
  std::ranges::transform(inputs, std::back_inserter(storages), ShardedStorage::of);
  const double ord = order.isNone() ? 0 : order.toScalar().toDouble();
  OperandHashes operands;
  operands.add_to_all(std::bit_cast<uint64_t>(ord));
  const bool is_collective = context.in_scope() && context.agrees_on(storages, rule.name, operands);
  if (!is_collective && rule.reduction != Reduction::kNorm) {
    return false;
  }
  const std::vector<Statistic> values =
      is_collective ? context.reduce(rule.name, storages, rule.reduction, ord)
                    : context.norms(storages, ord);

  const c10::IValue keepdim = call.named("keepdim");
  std::vector<at::Tensor> results;
  std::vector<at::Tensor> sources;
  size_t item = 0;
  c10::IValue output = map_tensors(call.argument(0), [&](const at::Tensor& input) {
    const std::vector<int64_t> sizes(keepdim.isBool() && keepdim.toBool() ? input.dim() : 0, 1);
    const auto options =
        input.options().dtype(dtype.isNone() ? input.scalar_type() : dtype.toScalarType());
    const auto& [on_host, on_device, ready] = values[item++];
    if (!on_device.defined()) {
      // Through a wide type, so that what overflows becomes infinite as it would in the kernel.
      return at::full(sizes, on_host, at::kDouble).to(options);
    }
    if (item == 1 || ready != values[item - 2].ready) {
      wait_for(ready);
      record_current_stream(on_device);
    }
    sources.push_back(on_device.view(sizes));
    return results.emplace_back(at::empty(sizes, options));
  });
  compat::copy_each(results, sources);
  call.finish({std::move(output)});
  return true;
}

// Of a list of tensors, those that are stored together may still be reduced on their shards.
bool try_reduce_in_parts(const Call& call) {
  if (!call.rule.per_item) {
    return false;
  }
  Anchors some = find_anchors(call, [](const Call& call, size_t item) {
    const at::Tensor& tensor = call.argument(0).toListRef()[item].toTensor();
    return lines_up(tensor, tensor) ? tensor : at::Tensor();
  });
  if (some.items.size() == item_count(call)) {
    some.items.clear();  // That has been tried.
  }
  return try_in_parts(call, some.items);
}

}  // namespace

void run_reduction(const Call& call, const Operands& operands) {
  if (!(lists_match(call) && (try_reduce_on_shards(call) || try_reduce_in_parts(call)))) {
    run_on_whole_tensors(call, operands);
  }
}

}  // namespace lazyshard

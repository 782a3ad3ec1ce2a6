#include "dispatch/reductions.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/full.h>

#include <bit>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/hash.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/norms.h"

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

double all_reduce_statistic(Channel& channel, const Shard& shard, Reduction reduction) {
  const at::Tensor& part = shard.now.data;
  const bool sums = reduction == Reduction::kSum || reduction == Reduction::kMean;
  const double sign = reduction == Reduction::kMin ? -1 : 1;  // A minimum is a maximum, negated.
  std::array value{sums ? 0.0 : -INFINITY};
  if (sums) {
    value[0] = part.sum(at::toOpMathType(shard.dtype)).item<double>();
  } else if (part.numel() > 0) {
    value[0] = sign * (sign > 0 ? part.max() : part.min()).item<double>();
  }
  const auto combine = [&](double a, double b) {
    return sums || std::isnan(a) || std::isnan(b) ? a + b : std::max(a, b);
  };
  all_reduce<double>(channel, value, combine, "for the parts of a reduction");
  return reduction == Reduction::kMean ? value[0] / static_cast<double>(shard.layout.numel())
                                       : sign * value[0];
}

}  // namespace

bool try_reduce_on_shards(const Call& call) {
  const Rule& rule = call.rule;
  const c10::IValue dtype = call.named("dtype");
  std::vector<at::Tensor> inputs;
  Call::for_each_in(call.argument(0), [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  const auto suits = [&](const at::Tensor& tensor) {
    const c10::ScalarType own = tensor.scalar_type();
    return is_whole_view(tensor) && tensor.is_floating_point() && tensor.element_size() > 1 &&
           tensor.numel() > 0 &&
           &ShardedStorage::of(tensor)->owner() == &ShardedStorage::of(inputs[0])->owner() &&
           (dtype.isNone() || dtype.toScalarType() == own ||
            dtype.toScalarType() == at::toOpMathType(own)) &&
           covers_every_dim(call.named("dim"), tensor);
  };
  const c10::IValue order = call.named("ord");
  if (rule.tensors.size() != 1 || order.isComplexDouble() || !std::ranges::all_of(inputs, suits)) {
    return false;
  }
  Team& team = Team::of(*ShardedStorage::of(inputs[0]));
  if (rule.reduction != Reduction::kNorm && !team.in_scope()) {
    return false;
  }

  const NoDispatchGuard hidden;
  std::vector<Shard*> shards;
  shards.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    shards.push_back(&ShardedStorage::of(input)->shard());
  }
  std::vector<double> values;
  if (!team.in_scope()) {
    values = team.norms(shards, order.toScalar().toDouble());
  } else {
    const auto held = team.lock();
    uint64_t which = 0;
    for (const Shard* shard : shards) {
      which = mix(which, shard->id);
    }
    const double ord = order.isNone() ? 0 : order.toScalar().toDouble();
    team.agree(c10::str(rule.name, " of ", shards[0]->name),
               mix(which, std::bit_cast<uint64_t>(ord)));
    values = rule.reduction == Reduction::kNorm
                 ? all_reduce_norms(team.channel(), shards, ord)
                 : std::vector{all_reduce_statistic(team.channel(), *shards[0], rule.reduction)};
  }

  const c10::IValue keepdim = call.named("keepdim");
  size_t item = 0;
  call.finish({map_tensors(call.argument(0), [&](const at::Tensor& input) {
    const std::vector<int64_t> sizes(keepdim.isBool() && keepdim.toBool() ? input.dim() : 0, 1);
    // Through a wide type, so that what overflows becomes infinite as it would in the kernel.
    const at::Tensor wide = at::full(sizes, values[item++], at::kDouble);
    return wide.to(
        input.options().dtype(dtype.isNone() ? input.scalar_type() : dtype.toScalarType()));
  })});
  return true;
}

}  // namespace lazyshard

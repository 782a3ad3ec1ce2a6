#include "csrc/store/norms.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

#include "csrc/control/agreement.h"

namespace lazyshard {

at::Tensor partial_norm(const at::Tensor& part, double order) {
  if (part.numel() == 0) {
    return at::full({}, order < 0 ? INFINITY : 0.0, part.options().dtype(at::kFloat));
  }
  return at::linalg_vector_norm(part, order, std::nullopt, false,
                                at::toOpMathType(part.scalar_type()));
}

double combine_norms(double a, double b, double order) {
  if (order == 0 || std::isnan(a) || std::isnan(b)) {
    return a + b;
  }
  // Scaling by the term that dominates keeps high orders from overflowing.
  const double scale = order > 0 ? std::max(a, b) : std::min(a, b);
  if (std::isinf(order) || scale == 0 || std::isinf(scale)) {
    return scale;
  }
  return scale * std::pow(std::pow(a / scale, order) + std::pow(b / scale, order), 1 / order);
}

std::vector<double> all_reduce_norms(Channel& channel, StoredShards shards, double order) {
  std::vector<at::Tensor> partials;  // All are started before the host waits for the first.
  for (const StoredShard* shard : shards) {
    partials.push_back(partial_norm(shard->data(), order));
  }
  std::vector<double> norms;
  std::ranges::transform(partials, std::back_inserter(norms),
                         [](const at::Tensor& norm) { return norm.item<double>(); });
  all_reduce<double>(
      channel, norms, [&](double a, double b) { return combine_norms(a, b, order); },
      "for the parts of a norm");
  return norms;
}

}  // namespace lazyshard

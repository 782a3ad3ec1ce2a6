#include "csrc/tensor/fingerprint.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

constexpr size_t kFewBytes = 16;
constexpr uint64_t kOddConstant = 0x9e3779b97f4a7c15ULL;

thread_local std::optional<int64_t> vouched_origin;

// Four independent lanes keep up with memory.
uint64_t hash_bytes(Span bytes) {
  using Lanes = std::array<uint64_t, 4>;
  constexpr int64_t kBlock = sizeof(Lanes);
  Lanes lanes{};
  const auto absorb = [&](const std::byte* data, int64_t size) {
    Lanes words{};
    std::memcpy(words.data(), data, size);
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      const auto product = static_cast<__uint128_t>(lanes[lane] + words[lane] + 1) * kOddConstant;
      lanes[lane] = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
    }
  };
  const int64_t whole = bytes.size / kBlock * kBlock;
  for (int64_t done = 0; done < whole; done += kBlock) {
    absorb(bytes.data + done, kBlock);
  }
  if (whole < bytes.size) {
    absorb(bytes.data + whole, bytes.size - whole);
  }
  return mix(mix(mix(mix(bytes.size, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
}

// A sum with pseudo-random odd weights, in integers that wrap, so that its order does not matter.
at::Tensor hash_on_device(const at::Tensor& flat) {
  constexpr int64_t kChunk = int64_t{1} << 20U;  // Bounds the temporaries.
  constexpr auto kFactor = std::bit_cast<int64_t>(kOddConstant);
  const int64_t size = flat.element_size();
  const at::Tensor words = flat.view(size == 1 ? at::kByte : size == 2 ? at::kShort : at::kInt);
  at::Tensor weights =
      at::arange(1, std::min(kChunk, words.numel()) + 1, words.options().dtype(at::kLong));
  for (int round = 0; round < 2; ++round) {
    weights.mul_(kFactor);
    weights.bitwise_xor_(weights.bitwise_right_shift(31));
  }
  weights.bitwise_or_(1);
  at::Tensor total;
  for (const at::Tensor& chunk : words.split(kChunk)) {
    const at::Tensor sum = chunk.mul(weights.narrow(0, 0, chunk.numel())).sum();
    total = total.defined() ? total.mul_(kFactor).add_(sum) : sum;
  }
  return total.view({1});
}

at::Tensor bytes_standing_for(const at::Tensor& dense) {
  const at::Tensor flat = dense.as_strided({dense.numel()}, {1});
  return (flat.nbytes() <= kFewBytes ? flat : hash_on_device(flat)).view(at::kByte);
}

}  // namespace

uint64_t fingerprint(const at::Tensor& dense) {
  const at::Tensor host = dense.is_cpu() ? dense : bytes_standing_for(dense).cpu();
  return mix(hash_bytes(span_of(host)), static_cast<uint64_t>(dense.scalar_type()));
}

void vouch_for_operands(std::optional<int64_t> origin) { vouched_origin = origin; }

bool are_operands_vouched_for() { return vouched_origin.has_value(); }

void OperandHashes::add(size_t item, uint64_t value) {
  uint64_t& hash = item == kAll ? shared_ : hashes_[item];
  hash = mix(hash, value);
}

void OperandHashes::add(size_t item, const at::Tensor& plain) {
  const at::Tensor dense = as_dense(plain);
  if (dense.is_cpu()) {
    add(item, fingerprint(dense));
  } else if (vouched_origin) {
    add(item, *vouched_origin);
  } else {
    add(item, static_cast<uint64_t>(dense.scalar_type()));
    const at::Tensor bytes = bytes_standing_for(dense);
    on_device_.push_back(on_device_.empty() ? bytes : bytes.to(on_device_.front().device()));
  }
}

uint64_t OperandHashes::hash(size_t item) const {
  return mix(shared_, hashes_[item % hashes_.size()]);
}

uint64_t OperandHashes::digest() {
  if (const at::Tensor bytes = on_device(); bytes.defined()) {
    add(kAll, fingerprint(bytes.cpu()));
    keep_to_host();
  }
  return std::accumulate(hashes_.begin(), hashes_.end(), shared_, mix);
}

at::Tensor OperandHashes::on_device() const {
  if (on_device_.empty()) {
    return {};
  }
  return on_device_.size() == 1 ? on_device_.front() : at::cat(on_device_);
}

}  // namespace lazyshard

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// Note [Fingerprints]
// Each rank writes its own part of a sharded tensor. If the ranks' operands differ, the parts make
// a tensor that no rank would hold under DDP. So a write hashes what it takes from this rank alone:
// numbers, plain tensors, and which sharded tensors it reads. Most writes compare that first; see
// Note [Private tensors]. For those that do not, the hash goes into the target's history, which
// every request and every fence compares anyway. It costs no message, and a mixture is never read.
//
// A tensor on a device is hashed there, and the result is copied to the host in the background.
// Requests and fences wait for that copy. The one that opens a step does not, so a clipping factor
// or a loss scale has the whole step in which to arrive. The factor of torch's own clip_grad_norm_
// needs no copy at all, since the package knows what it is made from, and vouches for it.

namespace lazyshard {

// Of a dense tensor's dtype and memory. It waits for the device.
uint64_t fingerprint(const at::Tensor& dense);

// Until it is called with nothing, this thread's operands on a device are a function of `origin`.
void vouch_for_operands(std::optional<int64_t> origin);
bool are_operands_vouched_for();

// What one write takes from this rank alone, for each of its items.
class OperandHashes {
 public:
  explicit OperandHashes(size_t items = 1) : hashes_(items) {}

  void add(size_t item, uint64_t value);
  void add(size_t item, const at::Tensor& plain);
  // An operand that every item shares.
  template <typename Value>
  void add_to_all(const Value& value) {
    add(kAll, value);
  }

  uint64_t hash(size_t item) const;
  // Of them all. It waits for the device, after which no operand is left there.
  uint64_t digest();

  // The old values do not matter. So neither does it that the ranks' differed, if nobody read them.
  void replace() { replaces_ = true; }
  bool replaces() const { return replaces_; }

  // The bytes on a device that stand for the operands there. Undefined if there are none.
  at::Tensor on_device() const;
  // For further writes with the same operands. Those on a device count for all that follow.
  void keep_to_host() { on_device_.clear(); }

 private:
  static constexpr size_t kAll = SIZE_MAX;

  std::vector<uint64_t> hashes_;
  uint64_t shared_ = 0;
  bool replaces_ = false;
  std::vector<at::Tensor> on_device_;
};

}  // namespace lazyshard

#pragma once

#include <cstdint>

namespace lazyshard {

// How a job is broken. After any fault, writes and fences raise.
enum class Fault : int64_t {
  kNone,
  // After these two the ranks still answer each other's reads, so that the weights can be saved.
  // Versions keep those reads right.
  kInterrupt,
  kDisagreement,
  // After these they do not.
  kWrongValue,
  kDeadlock,  // After one of the first two, a rank waits in a collective for one that is leaving.
  kLoss,
};

constexpr Fault kReadable = Fault::kDisagreement;

// True if the program is to blame. Every rank must hear of that, even one that reaches no further
// fence.
constexpr bool is_broken_rule(Fault fault) {
  return Fault::kDisagreement <= fault && fault <= Fault::kDeadlock;
}

}  // namespace lazyshard

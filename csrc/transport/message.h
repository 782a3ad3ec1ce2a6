#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "csrc/tensor/shard.h"

namespace lazyshard {

struct Wanted {
  int64_t id = 0;
  Stamp stamp;
  int64_t dtype = 0;  // A c10::ScalarType, to which the owner casts its part.
  bool operator==(const Wanted&) const = default;
};

// What a rank may say to another without being asked.
struct Message {
  enum class Type : int64_t {
    kRead,      // Send your parts of `shards` under the tag `number`.
    kNorm,      // Send the norms, of order `order`, of your parts of `shards`, likewise.
    kNudge,     // Join the planned gathers up to slot `number`.
    kFreed,     // The ranks below the sender all freed the set of shards that hashes to `number`.
    kRelease,   // Every rank did.
    kEdited,    // Forget what you have cached, and send a receipt.
    kAbort,     // The job is broken; `text` says how. `number` is the Fault.
    kLeaving,   // The sender will read no more from a job that is broken.
    kQuery,     // Where do you stand?
    kStanding,  // `text` says where.
    kPing,      // See CollectiveOrder::heartbeat.
  };

  static constexpr size_t kMaxBytes = 8192;
  static constexpr size_t kMaxShards = 240;

  Type type = Type::kPing;
  int64_t epoch = 0;
  int64_t number = 0;
  int64_t writes = 0;  // How many the sender has made since the job began.
  double order = 0;
  std::vector<Wanted> shards{};
  std::string text{};
  int64_t meetings = 0;      // How many the sender has passed.
  uint64_t device_hash = 0;  // See Ledger::device_hash.

  bool operator==(const Message&) const = default;
};

// Text that does not fit in kMaxBytes is cut short.
std::vector<std::byte> encode(const Message& message);

// Nothing if the bytes do not start with a well-formed message.
std::optional<Message> decode(std::span<const std::byte> bytes);

}  // namespace lazyshard

#pragma once

#include "csrc/control/channel.h"
#include "csrc/store/shard_store.h"

namespace lazyshard {

// What a message of the types kRead and kNorm says.
struct ReadRequest {
  struct Item {
    int64_t id;
    Version version;
    c10::ScalarType dtype;  // The owner casts its part to this.
    bool operator==(const Item&) const = default;
  };

  static constexpr size_t kMaxItems = 240;
  static constexpr size_t kMaxRanges = 480;
  // An order for which the owners compute nothing, and only compare versions.
  static constexpr double kVersionsOnly = std::numeric_limits<double>::lowest();

  std::optional<double> norm_order;  // With one, the answer is a norm for each item and not data.
  int tag = 0;                       // Of the answer.
  // Where the reader is.
  int64_t epoch = 0;
  int64_t writes = 0;
  int64_t barriers = 0;
  uint64_t device_hash = 0;  // See ShardStore::device_hash.
  std::vector<Item> items;
  std::string newest{};  // The name of the item that was made last, which an owner may not have.
  std::vector<ElementRange> ranges{};  // Of the one item's shard, if not all of that is wanted.

  Message to_message() const;
  // Nothing if it is not well-formed.
  static std::optional<ReadRequest> from_message(const Message& message);

  bool operator==(const ReadRequest&) const = default;
};

}  // namespace lazyshard

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lazyshard {

// What a rank may say to another without being asked.
struct Message {
  enum class Type : int64_t {
    // For a channel's subscribers.
    kRead,     // Send your parts of some shards under the tag `number`. See ReadRequest.
    kNorm,     // Send the norms of those parts, likewise.
    kFreed,    // The ranks below the sender all freed the set of shards that hashes to `number`.
    kRelease,  // Every rank did.
    kEdited,   // Forget what you have cached, and send a receipt.
    kOffer,    // A step of OfferTree's. Its subscriber runs on the link's thread.
    kWrite,    // The same, for WriteOffers.
    // For the watchdog.
    kAbort,    // The job is broken; `text` says how. `number` is the Fault.
    kLeaving,  // The sender will read no more from a job that is broken.
    kQuery,    // What is your status?
    kStatus,   // `text` is.
    kPing,     // See CollectiveOrder::heartbeat.
  };

  static constexpr size_t kMaxBytes = 8192;
  static constexpr size_t kMaxWords = 1000;

  Type type = Type::kPing;
  int64_t epoch = 0;
  int64_t number = 0;
  int64_t writes = 0;  // How many the sender has made since the job began.
  std::vector<int64_t> words{};
  std::string text{};

  bool is_for_watchdog() const { return type >= Type::kAbort; }
  bool operator==(const Message&) const = default;
};

// Text that does not fit in kMaxBytes is cut short.
std::vector<std::byte> encode(const Message& message);

// Nothing if the bytes do not start with a well-formed message.
std::optional<Message> decode(std::span<const std::byte> bytes);

}  // namespace lazyshard

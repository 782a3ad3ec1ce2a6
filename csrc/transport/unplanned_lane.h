#pragma once

#include "csrc/transport/channel.h"
#include "csrc/transport/exchange.h"
#include "csrc/transport/ledger.h"

namespace lazyshard {

// One-sided reads: a rank asks, and the owners' service threads answer, whatever their programs are
// doing. See Note [The two lanes] and Note [Versions and fences].
class UnplannedLane {
 public:
  struct Target {
    Shard* shard;
    int64_t offset;         // Where the whole tensor goes in the buffer,
    c10::ScalarType dtype;  // and as what.
  };

  UnplannedLane(Channel& channel, Ledger& ledger) : channel_(channel), ledger_(ledger) {}

  // Starts to fill `buffer` with the targets at their current versions.
  TransferPtr fetch(std::span<const Target> targets, const at::Tensor& buffer);

  // The whole tensors' norms, from one number for each owner and tensor.
  std::vector<double> norms(std::span<Shard* const> shards, double order);

  // An order for which the owners compute nothing.
  static constexpr double kStampsOnly = std::numeric_limits<double>::lowest();

  // The owner's side.
  void handle(int source, const Message& request);
  // Answers the requests that were ahead of this rank. Call it whenever the ledger moves on.
  void catch_up();

 private:
  struct Request {
    int source;
    Message message;
  };

  Message make_request(Message::Type type, std::span<const Target> targets);
  bool try_answer(const Request& request);
  void answer(const Request& request, std::span<const Content> contents);

  Channel& channel_;
  Ledger& ledger_;
  std::atomic<int64_t> requests_ = 0;
  std::mutex mutex_;
  std::vector<Request> early_;
};

}  // namespace lazyshard

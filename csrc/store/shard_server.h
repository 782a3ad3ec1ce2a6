#pragma once

#include "csrc/device/downloader.h"
#include "csrc/store/read_request.h"

namespace lazyshard {

// The owner's side of one-sided reads. It answers on the channel's service thread, whatever the
// program is doing, and copies with no lock held. See Note [Versions and fences].
class ShardServer {
 public:
  ShardServer(Channel& channel, ShardStore& store);

  // Call it before the store gets a shard on an accelerator.
  void expect_shards_on(c10::Device device) { downloader_.prepare(device); }

  // Answers the requests that were ahead of this rank. Call it whenever the store moves on.
  void catch_up();

 private:
  struct Pending {
    int reader;
    ReadRequest request;
    std::vector<Snapshot> snapshots{};  // Of its items, once they have all been found.
    std::string first_name{};
    std::string refusal{};
  };

  void handle(int source, const Message& message);
  bool look_up(Pending& pending);
  void answer(const Pending& pending);

  Channel& channel_;
  ShardStore& store_;
  Downloader downloader_;
  std::mutex mutex_;
  std::vector<Pending> early_;
};

}  // namespace lazyshard

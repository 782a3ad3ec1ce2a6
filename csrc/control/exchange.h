#pragma once

#include <span>

#include "csrc/control/channel.h"

namespace lazyshard {

// A message costs about as much as copying this many bytes twice. Shorter parts travel packed in
// one message; longer ones go straight from and to their place.
constexpr int64_t kPackBelow = int64_t{256} << 10U;
constexpr int64_t kPackAlignment = 16;

// Offsets that lay parts of these sizes out as they travel, the short ones first. One more entry
// at the end is the total.
std::vector<int64_t> packed_offsets(std::span<const int64_t> sizes);

// Whether parts lie at packed_offsets() from one another, so that packing needs no copy.
enum class Parts { kScattered, kPacked };

// A set of sends and receives of host memory on the channel, waited for as one. Sends go on
// if it is dropped.
class Exchange : public Transfer {
 public:
  explicit Exchange(Channel& channel) : channel_(channel) {}

  // Keeps memory alive for as long as the link may touch it, even if the exchange is dropped first.
  void keep(at::Tensor memory) { memory_->push_back(std::move(memory)); }
  // Memory that lasts as long as the exchange.
  std::byte* scratch(int64_t size);

  void send(int peer, int tag, Span bytes);
  void receive(int peer, int tag, Span bytes);
  // Both sides must list parts of the same sizes.
  void send(int peer, int tag, std::span<const Span> parts, Parts layout);
  void receive(int peer, int tag, std::span<const Span> parts, Parts layout);

  // Runs once everything has arrived, in the order given.
  void then(std::function<void()> step) { steps_.push_back(std::move(step)); }

  bool poll() override;
  int awaited_rank() const override { return done_ < posted_.size() ? posted_[done_].peer : -1; }

 private:
  struct Posted {
    OperationPtr operation;
    int peer;
  };

  void post(int peer, int tag, Span bytes, bool sending);
  void post(int peer, int tag, std::span<const Span> parts, Parts layout, bool sending);

  Channel& channel_;
  std::vector<Posted> posted_;
  size_t done_ = 0;
  std::shared_ptr<std::vector<at::Tensor>> memory_ = std::make_shared<std::vector<at::Tensor>>();
  std::vector<std::function<void()>> steps_;
};

}  // namespace lazyshard

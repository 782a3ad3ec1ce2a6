#pragma once

#include <span>

#include "csrc/transport/channel.h"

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

// A set of sends and receives of host memory on the channel, waited for as one.
class Exchange : public Transfer {
 public:
  explicit Exchange(Channel& channel) : channel_(channel) {}
  ~Exchange() override;

  // Keeps memory alive for as long as gloo may touch it.
  void keep(at::Tensor memory) { memory_.push_back(std::move(memory)); }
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
  int awaited_rank() const override { return done_ < works_.size() ? works_[done_].peer : -1; }

 private:
  struct Posted {
    c10::intrusive_ptr<c10d::Work> work;
    int peer;
  };

  void post(int peer, int tag, Span bytes, bool sending);
  void post(int peer, int tag, std::span<const Span> parts, Parts layout, bool sending);

  Channel& channel_;
  std::vector<Posted> works_;
  size_t done_ = 0;
  std::vector<at::Tensor> memory_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace lazyshard

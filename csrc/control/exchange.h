#pragma once

#include <span>

#include "csrc/control/channel.h"

namespace lazyshard {

// A set of sends and receives of host memory on the channel, waited for as one. Sends go on
// if it is dropped.
class Exchange : public Transfer {
 public:
  explicit Exchange(Channel& channel) : channel_(channel) {}

  // Keeps memory alive for as long as the link may touch it, even if the exchange is dropped first.
  void keep(at::Tensor memory) { memory_->push_back(std::move(memory)); }
  // Memory that lasts as long as the exchange.
  std::byte* scratch(int64_t size);

  // Each side may have the bytes in any parts, but in all as many as the other has.
  void send(int peer, Tag tag, std::span<const Span> parts) { post(peer, tag, parts, true); }
  void receive(int peer, Tag tag, std::span<const Span> parts) { post(peer, tag, parts, false); }
  void send(int peer, Tag tag, Span bytes) { post(peer, tag, {&bytes, 1}, true); }
  void receive(int peer, Tag tag, Span bytes) { post(peer, tag, {&bytes, 1}, false); }

  // Takes back its receives. See Connection::cancel.
  void cancel();

  // Runs once everything has arrived, in the order given.
  void then(std::function<void()> step) { steps_.push_back(std::move(step)); }

  bool poll() override;
  int awaited_rank() const override { return done_ < posted_.size() ? posted_[done_].peer : -1; }

 private:
  struct Posted {
    OperationPtr operation;
    int peer;
  };

  void post(int peer, Tag tag, std::span<const Span> parts, bool sending);

  Channel& channel_;
  std::vector<Posted> posted_;
  size_t done_ = 0;
  std::shared_ptr<std::vector<at::Tensor>> memory_ = std::make_shared<std::vector<at::Tensor>>();
  std::vector<std::function<void()>> steps_;
};

}  // namespace lazyshard

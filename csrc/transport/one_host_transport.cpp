#include "csrc/transport/one_host_transport.h"

namespace lazyshard {

class OneHostTransport::RoundTransfer final : public Transfer {
 public:
  RoundTransfer(OneHostTransport& transport, std::shared_ptr<Round> round)
      : transport_(transport), round_(std::move(round)) {}

  bool poll() override {
    laggard_ = round_->collect ? transport_.collect_through(round_->number, insists_, true) : -1;
    return laggard_ < 0 && (!round_->rest || round_->rest->poll());
  }
  int awaited_rank() const override { return laggard_; }
  void insist() override { insists_ = true; }
  StreamPoint end() const override { return round_->rest ? round_->rest->end() : nullptr; }

 private:
  OneHostTransport& transport_;
  const std::shared_ptr<Round> round_;
  int laggard_ = -1;
  bool insists_ = false;
};

OneHostTransport::OneHostTransport(std::string_view name, Channel& channel, Offers& offers,
                                   c10::Device device, std::shared_ptr<Signals> signals)
    : Transport({name, true}),
      channel_(channel),
      offers_(offers),
      device_(device),
      rank_(channel.rank()),
      ranks_(channel.size()),
      signals_(std::move(signals)) {}

void OneHostTransport::end_reads() {
  const OnSideStream on_side(Side::kPull, device_, nullptr);
  signals_->post(Signals::kPulled);
}

void OneHostTransport::await_readers() {
  join_writers();
  signals_->await(Signals::kPulled, signals_->count(Signals::kPulled));
  writers_ = {};
  note_writer();  // The others wait for this one.
}

void OneHostTransport::await_writers() {
  const uint32_t count = signals_->count(Signals::kWritten);
  if (std::exchange(awaited_writes_, count) != count) {
    signals_->await(Signals::kWritten, count);
  }
}

void OneHostTransport::drain() {
  Condition reached([&] { return poll_for_a_tick([&] { return signals_->are_reached(); }); });
  channel_.await(reached, "for the ranks' devices");
}

TransferPtr OneHostTransport::pass_around(c10::function_ref<void(uint32_t slot)> fill,
                                          Collect collect) {
  channel_.watchdog().check();
  TORCH_INTERNAL_ASSERT(uncollected_.size() < kReductionsInFlight);
  const uint32_t number = count_rounds() + 1;
  wait_for(collected_[number % collected_.size()]);
  fill(number % kSlots);
  wait_for(filled_);  // The last round may have begun on another stream, and a counter only rises.
  signals_->post(Signals::kFilled, offers_.position());
  filled_ = mark_stream(device_);
  const auto round = std::make_shared<Round>(Round{number, std::move(collect)});
  uncollected_.push_back(round);
  if (!device_.is_cpu()) {  // So that it overlaps what the host enqueues next.
    collect_through(number, /*insists=*/false, /*sleeps=*/false);
  }
  return std::make_unique<RoundTransfer>(*this, round);
}

// Returns the rank that stops it, or -1.
int OneHostTransport::collect_through(uint32_t number, bool insists, bool sleeps) {
  const int64_t position = insists || device_.is_cpu() ? INT64_MAX : offers_.position();
  while (!uncollected_.empty() && uncollected_.front()->number != number + 1) {
    Round& round = *uncollected_.front();
    const int laggard = signals_->find_laggard(Signals::kFilled, round.number, position, sleeps);
    if (laggard >= 0) {
      return laggard;
    }
    const OnSideStream on_side(Side::kRing, device_, nullptr);
    signals_->await(Signals::kFilled, round.number);
    round.rest = round.collect(round.number % kSlots);
    round.collect = {};
    collected_[round.number % collected_.size()] = mark_stream(device_);
    uncollected_.pop_front();
  }
  return -1;
}

}  // namespace lazyshard

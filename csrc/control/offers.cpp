#include "csrc/control/offers.h"

#include <c10/util/ScopeExit.h>

#include "csrc/process/gil.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Which context may have offers open on a device.
struct Turn {
  std::mutex mutex;
  Offers* holder = nullptr;
};

Turn& turn() {
  static auto* const instance = new Turn;
  return *instance;
}

// Counts that may differ between ranks meet again at a multiple of this.
int64_t count_on(int64_t count, bool is_of_all) {
  constexpr int64_t kStride = 1 << 20;
  return round_up(count + 1, is_of_all ? kStride : 1);
}

}  // namespace

struct Offers::Offer {
  enum class State : uint8_t { kHeldBack, kOpen, kWithdrawing, kCommitted, kLaunched, kDeclined };

  uint64_t subject;
  Among among;
  std::optional<c10::Device> device;
  std::optional<std::chrono::milliseconds> patience;  // Without any, it is never declined.
  Launch launch;                                      // It holds the operands.
  int64_t weight = 0;
  std::function<void()> undo{};

  State state = State::kHeldBack;
  OfferTree::Window window{};
  std::optional<std::chrono::steady_clock::time_point> stalled_since{};
  bool insists = false;
  bool is_refused = false;

  TransferPtr transfer{};
  std::exception_ptr error{};

  bool is_ordered() const { return device && !device->is_cpu(); }
  bool is_stalled_gather() const { return patience && stalled_since && !is_refused; }
  bool is_decided() const { return state == State::kLaunched || state == State::kDeclined; }
  void run() noexcept {
    try {
      transfer = launch();
    } catch (...) {
      error = std::current_exception();
    }
  }
};

class Offers::Waiting final : public Transfer {
 public:
  Waiting(Offers& offers, std::shared_ptr<Offer> offer)
      : offers_(offers), offer_(std::move(offer)) {}

  bool poll() override {
    if (!is_decided_ && !await_decision()) {
      return false;
    }
    if (offer_->error) {  // The other ranks have launched theirs.
      Watchdog& watchdog = offers_.row_.watchdog();
      watchdog.or_fail("a collective", [&] {
        watchdog.naming_losses([&] { std::rethrow_exception(offer_->error); });
      });
    }
    return !offer_->transfer || offer_->transfer->poll();
  }

  int awaited_rank() const override {
    return is_decided_ && offer_->transfer ? offer_->transfer->awaited_rank() : -1;
  }
  void insist() override { insists_ = true; }
  void withdraw() override {
    const std::lock_guard lock(offers_.monitor_->mutex);
    offer_->is_refused = offer_->patience.has_value();
    offers_.update();
  }
  StreamPoint end() const override { return offer_->transfer ? offer_->transfer->end() : nullptr; }
  bool was_declined() const override { return offer_->state == Offer::State::kDeclined; }

 private:
  // Ranks that agree seldom differ by a tick, so they send nothing but the offer.
  bool await_decision() {
    if (offer_->is_ordered()) {
      offers_.resume();
    }
    std::unique_lock lock(offers_.monitor_->mutex);
    const auto is_decided = [&] { return offer_->is_decided(); };
    if (offers_.apart_ && offer_->patience) {
      stall();
    }
    is_decided_ = offers_.monitor_->changed.wait_for(lock, kTick, is_decided);
    if (!is_decided_) {
      stall();
    }
    return is_decided_;
  }

  void stall() {
    offer_->stalled_since = offer_->stalled_since.value_or(std::chrono::steady_clock::now());
    offer_->insists = insists_;
    offers_.update();
  }

  Offers& offers_;
  const std::shared_ptr<Offer> offer_;
  bool insists_ = false;
  bool is_decided_ = false;
};

Offers::Offers(Channel& row, Channel& column)
    : row_(row), tree_(row, column, Message::Type::kOffer, Among::kRow) {
  for (Channel* channel : {&row, &column}) {
    channel->subscribe(Message::Type::kOffer, [this, channel](int source, const Message& message) {
      const std::lock_guard lock(monitor_->mutex);
      tree_.handle(*channel, source, message);
      update();
    });
  }
}

TransferPtr Offers::propose(Proposal proposal, std::chrono::milliseconds patience,
                            std::optional<c10::Device> device, Launch launch,
                            std::function<void()> undo) {
  patience = std::min(patience, row_.timeout() / 2);
  return make(std::make_shared<Offer>(Offer{proposal.subject, Among::kRow, device, patience,
                                            std::move(launch), proposal.weight, std::move(undo)}));
}

// The fence holds the context's lock, so no other thread proposes meanwhile.
uint64_t Offers::take_riders(c10::function_ref<void()> propose_some) {
  const auto end = c10::make_scope_exit([&] { takes_riders_ = false; });
  takes_riders_ = true;
  propose_some();
  uint64_t hash = 0;
  for (const std::shared_ptr<Offer>& rider : riders_) {
    hash = mix(hash, rider->subject);
  }
  return hash;
}

void Offers::decide_riders(bool are_alike) {
  const std::lock_guard lock(monitor_->mutex);
  for (const std::shared_ptr<Offer>& rider : std::exchange(riders_, {})) {
    if (are_alike) {
      launch(rider);
    } else {
      rider->is_refused = true;
      restate(*rider);
    }
  }
}

TransferPtr Offers::require(Among among, c10::Device device, Launch launch) {
  return make(std::make_shared<Offer>(Offer{0, among, device, std::nullopt, std::move(launch)}));
}

TransferPtr Offers::make(const std::shared_ptr<Offer>& offer) {
  row_.watchdog().check();
  if (offer->is_ordered()) {
    uses_device_ = true;
    resume();
  }
  const std::lock_guard lock(monitor_->mutex);
  if (!offer->patience) {
    const auto among = static_cast<size_t>(offer->among);
    offer->subject = mix(mix(hash_text("required"), among), required_[among]++);
  } else if (takes_riders_) {
    return std::make_unique<Waiting>(*this, riders_.emplace_back(offer));
  } else if (apart_ > Objection::kWaitsForAnother || open_.contains(offer->subject)) {
    offer->undo();
    return nullptr;
  }
  open_.emplace(offer->subject, offer);
  update();
  return std::make_unique<Waiting>(*this, offer);
}

// Brings what this rank has said in line with where it stands.
void Offers::update() {
  do {
    while (const auto event = tree_.next_event()) {
      apply(*event);
    }
    for (const auto& [subject, offer] : open_) {
      restate(*offer);
    }
    if (std::erase_if(open_, [](const auto& entry) { return entry.second->is_decided(); }) > 0) {
      monitor_->changed.notify_all();
    }
    if (!tree_.has_events()) {
      judge_stalls();
    }
  } while (tree_.has_events());
}

void Offers::apply(const OfferTree::Event& event) {
  using Kind = OfferTree::Event::Kind;
  if (event.kind == Kind::kStalled) {
    apart_ = apart_ ? std::optional(Objection::kWaitsForAnother) : std::nullopt;
    return;
  }
  const auto found = open_.find(event.subject);
  if (found == open_.end()) {
    return;
  }
  const std::shared_ptr<Offer> offer = found->second;
  if (event.kind == Kind::kCommitted) {
    open_.erase(found);
    apart_ = offer->patience ? std::nullopt : apart_;
    launch(offer);
  } else if (event.kind == Kind::kWithdrawn) {
    offer->state = Offer::State::kHeldBack;
    monitor_->changed.notify_all();
  } else if (offer->patience) {
    offer->is_refused = true;
    apart_ = event.objection;
  }
}

void Offers::launch(const std::shared_ptr<Offer>& offer) {
  if (!offer->device) {
    offer->run();
    offer->state = Offer::State::kLaunched;
    monitor_->changed.notify_all();
    return;
  }
  offer->state = Offer::State::kCommitted;
  ++monitor_->launching;
  launcher_.push([monitor = monitor_, offer = offer]() mutable {
    offer->run();
    const std::lock_guard lock(monitor->mutex);
    std::exchange(offer, {})->state = Offer::State::kLaunched;  // Its waiter frees the operands.
    --monitor->launching;
    monitor->changed.notify_all();
  });
}

void Offers::restate(Offer& offer) {
  using State = Offer::State;
  offer.is_refused = offer.is_refused || (offer.patience && apart_ > Objection::kWaitsForAnother);
  const bool stands = !offer.is_refused && (has_turn_ || !offer.is_ordered());
  OfferTree::Window window{};
  if (offer.is_ordered()) {
    window = {position_, offer.insists ? INT64_MAX : position()};
  }
  if (offer.state == State::kOpen && (!stands || window != offer.window)) {
    offer.state = State::kWithdrawing;
    tree_.withdraw(offer.subject);
  } else if (offer.state == State::kHeldBack && offer.is_refused) {
    offer.undo();
    offer.state = State::kDeclined;
  } else if (offer.state == State::kHeldBack && stands) {
    offer.state = State::kOpen;
    offer.window = window;
    tree_.offer(offer.subject, offer.among, window);
  }
}

void Offers::judge_stalls() {
  std::optional<std::pair<int64_t, uint64_t>> awaited;
  for (const auto& [subject, offer] : open_) {
    if (offer->is_stalled_gather()) {
      awaited = {offer->weight, subject};
      if (std::chrono::steady_clock::now() - *offer->stalled_since > *offer->patience) {
        return tree_.object(subject, Objection::kSilent);
      }
      tree_.report(subject, {offer->window.first, barriers_, progress_, offer->weight});
    }
  }
  for (const auto& [subject, stall] : tree_.stalls()) {
    const auto mine = open_.find(subject);
    const bool has_offered = mine != open_.end() && mine->second->state == Offer::State::kOpen &&
                             mine->second->window.first == stall.position;
    if (has_offered || stall.barriers != barriers_) {
      continue;
    }
    if (at_barrier_ || at_write_ || progress_ > stall.progress) {
      return tree_.object(subject, Objection::kAhead);
    }
    if (awaited) {  // Both ranks name the same.
      return tree_.object(std::min(*awaited, std::pair(stall.weight, subject)).second,
                          Objection::kWaitsForAnother);
    }
  }
}

void Offers::take_turn() {
  const WithoutGil released;
  const std::lock_guard in_turn(turn().mutex);
  if (Offers* const other = std::exchange(turn().holder, this); other != nullptr && other != this) {
    other->give_up_turn();
  }
  const std::lock_guard lock(monitor_->mutex);
  has_turn_ = suspensions_ == 0;
  update();
}

void Offers::quiet_all() {
  const WithoutGil released;
  const std::lock_guard in_turn(turn().mutex);
  if (Offers* const holder = std::exchange(turn().holder, nullptr)) {
    holder->give_up_turn();
  }
}

void Offers::give_up_turn(bool is_of_all) {
  const auto is_quiet = [&] {
    return monitor_->launching == 0 && std::ranges::all_of(open_, [](const auto& entry) {
             return !entry.second->is_ordered() || entry.second->state == Offer::State::kHeldBack;
           });
  };
  Condition quiet([&] {
    std::unique_lock lock(monitor_->mutex);
    has_turn_ = false;
    update();
    return row_.watchdog().is_stopped() || monitor_->changed.wait_for(lock, kTick, is_quiet);
  });
  if (uses_device_) {
    const WithoutGil released;
    row_.await(quiet, "to withdraw its offers", /*tolerated=*/Fault::kLoss);
  }
  {
    const std::lock_guard lock(monitor_->mutex);
    position_ = count_on(position_, is_of_all);
  }
  count_progress(is_of_all);
}

void Offers::suspend(bool is_of_all) {
  {
    const std::lock_guard lock(monitor_->mutex);
    ++suspensions_;
  }
  give_up_turn(is_of_all);
}

void Offers::end_suspension() {
  const std::lock_guard lock(monitor_->mutex);
  --suspensions_;
}

void Offers::count_progress(bool is_of_all) {
  const std::lock_guard lock(monitor_->mutex);
  progress_ = count_on(progress_, is_of_all);
  apart_ = apart_ == Objection::kAhead ? Objection::kWaitsForAnother : apart_;
  update();
}

void Offers::reach_barrier() {
  const std::lock_guard lock(monitor_->mutex);
  at_barrier_ = true;
  update();
}

void Offers::set_at_write(bool at_write) {
  const std::lock_guard lock(monitor_->mutex);
  at_write_ = at_write;
  update();
}

void Offers::pass_barrier() {
  const std::lock_guard lock(monitor_->mutex);
  at_barrier_ = false;
  ++barriers_;
  progress_ = 0;
  apart_.reset();
}

void Offers::begin_epoch(int64_t epoch) {
  const std::lock_guard lock(monitor_->mutex);
  position_ = (epoch % (1 << 16)) << 44U;  // Those of different epochs are never compared.
  update();
}

void Offers::close() {
  launcher_.stop();
  const std::lock_guard in_turn(turn().mutex);
  if (turn().holder == this) {
    turn().holder = nullptr;
  }
}

}  // namespace lazyshard

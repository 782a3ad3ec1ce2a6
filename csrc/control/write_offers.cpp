#include "csrc/control/write_offers.h"

#include <thread>
#include "csrc/process/gil.h"

namespace lazyshard {

WriteOffers::WriteOffers(Channel& row, Channel& column)
    : row_(row), tree_(row, column, Message::Type::kWrite, Among::kMesh) {
  for (Channel* channel : {&row, &column}) {
    channel->subscribe(Message::Type::kWrite, [this, channel](int source, const Message& message) {
      const std::lock_guard lock(mutex_);
      tree_.handle(*channel, source, message);
      update();
    });
  }
}

bool WriteOffers::decide(uint64_t subject, std::chrono::milliseconds patience,
                         std::unique_lock<std::mutex>& lock) {
  subject_ = subject;
  state_ = State::kOpen;
  deadline_ = Clock::now() + std::min(patience, row_.timeout() / 2);
  is_stalled_ = declines_ > 0;  // Ranks that agree seldom differ by a tick, and say no more.
  tree_.offer(subject, Among::kMesh, {});
  update();
  lock.unlock();
  Condition decided([&] {
    std::unique_lock waiting(mutex_);
    if (changed_.wait_for(waiting, kTick, [&] { return state_ >= State::kCommitted; })) {
      return true;
    }
    is_stalled_ = true;
    update();
    return false;
  });
  {
    const WithoutGil released;
    row_.await(decided, "for the other ranks");
  }
  lock.lock();
  return std::exchange(state_, State::kIdle) == State::kCommitted ||
         objection_ == OfferTree::Objection::kWaitsForAnother;
}

bool WriteOffers::agree(uint64_t subject, std::optional<std::chrono::milliseconds> patience) {
  row_.watchdog().check();
  std::unique_lock lock(mutex_);
  const bool is_taken =
      !(others_are_silent_ && patience) && decide(subject, patience.value_or(row_.timeout()), lock);
  declines_ += is_taken ? 0 : 1;
  update();
  return is_taken;
}

// A rank that has sent or received may be waiting for this one, or may soon go on. It objects as
// silent, and gets a few seconds.
bool WriteOffers::joins_backward() {
  const Clock::time_point end = Clock::now() + std::chrono::seconds(5);
  while (true) {
    row_.watchdog().check();
    std::unique_lock lock(mutex_);
    const bool joins = decide(kIdleBackward, row_.timeout(), lock);
    if (joins || objection_ != OfferTree::Objection::kSilent || Clock::now() > end) {
      return joins;
    }
    lock.unlock();
    std::this_thread::sleep_for(kTick);
  }
}

void WriteOffers::update() {
  do {
    while (const auto event = tree_.next_event()) {
      apply(*event);
    }
    judge_stalls();
  } while (tree_.has_events());
}

void WriteOffers::apply(const OfferTree::Event& event) {
  using Kind = OfferTree::Event::Kind;
  if (event.kind == Kind::kStalled) {
    others_are_silent_ = false;
  } else if (event.subject != subject_ ||
             (state_ != State::kOpen && state_ != State::kWithdrawing)) {
    return;
  } else if (event.kind == Kind::kCommitted) {
    state_ = State::kCommitted;
    ++commits_;
    declines_ = 0;
    others_are_silent_ = false;
    changed_.notify_all();
  } else if (event.kind == Kind::kWithdrawn) {
    state_ = State::kDeclined;
    changed_.notify_all();
  } else if (state_ == State::kOpen) {
    objection_ = event.objection;
    others_are_silent_ = event.objection == OfferTree::Objection::kSilent;
    state_ = State::kWithdrawing;
    tree_.withdraw(subject_);
  }
}

// A stall's `position`, `progress` and `weight` hold the collectives, commits and declines. For a
// backward, `progress` is the lone ones.
void WriteOffers::judge_stalls() {
  using Objection = OfferTree::Objection;
  const bool is_open = state_ == State::kOpen;
  if (is_open && is_stalled_) {
    if (Clock::now() > deadline_) {
      return tree_.object(subject_, Objection::kSilent);
    }
    tree_.report(subject_, {collectives_, barriers_,
                            subject_ == kIdleBackward ? lone_backwards_ : commits_, declines_});
  }
  const std::tuple mine(collectives_, commits_, declines_);
  for (const auto& [subject, stall] : tree_.stalls()) {
    const std::tuple theirs(stall.position, stall.progress, stall.weight);
    if (stall.barriers != barriers_ || (is_open && subject == subject_)) {
      continue;
    }
    if (subject == kIdleBackward &&
        std::pair(collectives_, lone_backwards_) > std::pair(stall.position, stall.progress)) {
      return tree_.object(subject, Objection::kAhead);
    }
    if (barrier_) {
      return tree_.object(subject,
                          barrier_ == subject ? Objection::kWaitsForAnother : Objection::kAhead);
    }
    if (subject == kIdleBackward) {
      if (has_exchanged_) {
        return tree_.object(subject, Objection::kSilent);
      }
    } else if (mine > theirs || (is_open && (mine == theirs || subject_ == kIdleBackward))) {
      return tree_.object(subject, Objection::kAhead);
    }
  }
}

void WriteOffers::note_point_to_point() {
  const std::lock_guard lock(mutex_);
  has_exchanged_ = true;
  update();
}

void WriteOffers::count_lone_backward() {
  const std::lock_guard lock(mutex_);
  ++lone_backwards_;
  update();
}

void WriteOffers::pass_over() {
  const std::lock_guard lock(mutex_);
  ++declines_;
  update();
}

void WriteOffers::count_collective() {
  const std::lock_guard lock(mutex_);
  ++collectives_;
  commits_ = declines_ = lone_backwards_ = 0;
  others_are_silent_ = has_exchanged_ = false;
  update();
}

void WriteOffers::reach_barrier(std::string_view topic) {
  const std::lock_guard lock(mutex_);
  barrier_ = hash_text(topic);
  update();
}

void WriteOffers::pass_barrier() {
  const std::lock_guard lock(mutex_);
  ++barriers_;
  collectives_ = commits_ = declines_ = lone_backwards_ = 0;
  others_are_silent_ = has_exchanged_ = false;
  barrier_.reset();
  update();
}

}  // namespace lazyshard

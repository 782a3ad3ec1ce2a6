#include "csrc/control/offer_tree.h"

#include "csrc/control/agreement.h"

namespace lazyshard {

OfferTree::OfferTree(Channel& row, Channel& column, Message::Type type, Among hints)
    : row_(row), type_(type), hints_(hints) {
  for (Channel* channel : {&row, &column}) {
    for (const int child : tree_children(channel->rank(), channel->size())) {
      children_.push_back({channel, child});
    }
    if (channel->rank() > 0) {
      parent_ = {channel, tree_parent(channel->rank())};
      break;
    }
  }
}

std::optional<OfferTree::Event> OfferTree::next_event() {
  if (events_.empty()) {
    return std::nullopt;
  }
  const Event event = events_.front();
  events_.pop_front();
  return event;
}

void OfferTree::send(const Neighbour& to, Step step, uint64_t subject, Among among,
                     Numbers numbers) {
  try {
    to.channel->post(to.rank, {.type = type_,
                               .epoch = decisions_,
                               .number = static_cast<int64_t>(step),
                               .words = {static_cast<int64_t>(subject), static_cast<int64_t>(among),
                                         numbers[0], numbers[1], numbers[2], numbers[3]}});
  } catch (const c10::Error&) {  // Its loss is on record, and ends every wait.
  }
}

void OfferTree::add(uint64_t subject, Among among, int from, Window window) {
  Tally& tally = tallies_[subject];
  tally.among = among;
  tally.windows[from] = window;
  for (const auto& [rank, other] : tally.windows) {
    window = {std::max(window.first, other.first), std::min(window.last, other.last)};
  }
  const auto below = std::ranges::count_if(
      children_, [&](const Neighbour& child) { return reaches(child, among); });
  if (std::ssize(tally.windows) <= below || window.first > window.last) {
    return;
  }
  if (is_root(among)) {
    announce(Step::kCommit, subject, among);
  } else {
    tally.is_passed_up = true;
    send(*parent_, Step::kOffer, subject, among, {window.first, window.last});
  }
}

// The request climbs only as far as the offer has. If it finds none, the commit is on its way down.
void OfferTree::take_back(uint64_t subject, int from) {
  const auto found = tallies_.find(subject);
  if (found == tallies_.end() || !found->second.windows.contains(from)) {
    return;
  }
  Tally& tally = found->second;
  tally.withdrawing.insert(from);
  if (!tally.is_passed_up) {
    grant_withdrawals(subject);
  } else if (tally.withdrawing.size() == 1) {
    send(*parent_, Step::kWithdraw, subject, tally.among);
  }
}

void OfferTree::grant_withdrawals(uint64_t subject) {
  Tally& tally = tallies_[subject];
  tally.is_passed_up = false;
  for (const int from : std::exchange(tally.withdrawing, {})) {
    tally.windows.erase(from);
    if (from == kSelf) {
      events_.push_back({Event::Kind::kWithdrawn, subject});
    } else {
      send(children_[from], Step::kWithdrawn, subject, tally.among);
    }
  }
  if (tally.windows.empty()) {
    tallies_.erase(subject);
  }
}

void OfferTree::report(uint64_t subject, Stall stall) {
  if (stalls_.contains(subject) || !reported_.insert(subject).second) {
    return;
  }
  const Numbers numbers{stall.position, stall.barriers, stall.progress, stall.weight};
  if (is_root(hints_)) {
    announce(Step::kStall, subject, hints_, numbers);
  } else {
    send(*parent_, Step::kReport, subject, hints_, numbers);
  }
}

void OfferTree::object(uint64_t subject, Objection objection) {
  const Numbers numbers{static_cast<int64_t>(objection)};
  if (is_root(hints_)) {
    announce(Step::kRefuse, subject, hints_, numbers);
  } else if (!std::exchange(has_objected_, true)) {
    send(*parent_, Step::kObject, subject, hints_, numbers);
  }
}

void OfferTree::announce(Step step, uint64_t subject, Among among, Numbers numbers) {
  for (const Neighbour& child : children_) {
    if (reaches(child, among)) {
      send(child, step, subject, among, numbers);
    }
  }
  if (step == Step::kStall) {
    stalls_[subject] = {numbers[0], numbers[1], numbers[2], numbers[3]};
    events_.push_back({Event::Kind::kStalled, subject});
    return;
  }
  ++decisions_;
  reported_.clear();
  stalls_.clear();
  has_objected_ = false;
  if (step == Step::kCommit) {
    tallies_.erase(subject);
    events_.push_back({Event::Kind::kCommitted, subject});
  } else {
    events_.push_back({Event::Kind::kRefused, subject, static_cast<Objection>(numbers[0])});
  }
}

void OfferTree::handle(const Channel& channel, int source, const Message& message) {
  const auto is_sender = [&](const Neighbour& neighbour) {
    return neighbour.channel == &channel && neighbour.rank == source;
  };
  const auto step = static_cast<Step>(message.number);
  const auto child = std::ranges::find_if(children_, is_sender);
  if (message.words.size() != 2 + Numbers().size() ||
      !(step < Step::kCommit ? child != children_.end() : parent_ && is_sender(*parent_))) {
    return;
  }
  const auto from = static_cast<int>(child - children_.begin());
  const auto subject = static_cast<uint64_t>(message.words[0]);
  const Among among = message.words[1] == 0 ? Among::kRow : Among::kMesh;
  const Numbers numbers{message.words[2], message.words[3], message.words[4], message.words[5]};
  const bool is_current = message.epoch == decisions_;
  switch (step) {
    case Step::kOffer:
      add(subject, among, from, {numbers[0], numbers[1]});
      break;
    case Step::kWithdraw:
      take_back(subject, from);
      break;
    case Step::kReport:
      if (is_current) {
        report(subject, {numbers[0], numbers[1], numbers[2], numbers[3]});
      }
      break;
    case Step::kObject:
      if (is_current) {
        object(subject, static_cast<Objection>(numbers[0]));
      }
      break;
    case Step::kWithdrawn:
      grant_withdrawals(subject);
      break;
    case Step::kCommit:
    case Step::kStall:
    case Step::kRefuse:
      announce(step, subject, among, numbers);
  }
}

}  // namespace lazyshard

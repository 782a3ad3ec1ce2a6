#pragma once

#include <deque>
#include <set>

#include "csrc/control/channel.h"

namespace lazyshard {

// The ranks that must make an offer.
enum class Among : uint8_t { kRow, kMesh };

// One rank's node of the tree in which offers meet. See Note [Offers]. A rank sends at most
// three messages along each dimension for each step. Its owner's lock guards it.
//
// The row's first rank decides, and every rank of the row hears its decisions in one order. For an
// offer among the whole mesh, those first ranks are a tree in turn.
class OfferTree {
 public:
  // The positions among the program's own collectives at which a rank would launch.
  struct Window {
    int64_t first;
    int64_t last;
    bool operator==(const Window&) const = default;
  };
  // Where a rank stands that cannot go on without an offer.
  struct Stall {
    int64_t position;
    int64_t barriers;
    int64_t progress;
    int64_t weight;
  };
  // Why the ranks will not meet over it.
  enum class Objection : uint8_t { kWaitsForAnother, kAhead, kSilent };

  struct Event {
    enum class Kind : uint8_t { kCommitted, kWithdrawn, kStalled, kRefused } kind;
    uint64_t subject;
    Objection objection{};
  };

  // Its messages are of `type`. Stalls and objections reach the ranks of `hints`.
  OfferTree(Channel& row, Channel& column, Message::Type type, Among hints);

  // A rank may have one offer of a subject at a time. It ends as committed or, if the rank has
  // asked for that in time, as withdrawn.
  void offer(uint64_t subject, Among among, Window window) { add(subject, among, kSelf, window); }
  void withdraw(uint64_t subject) { take_back(subject, kSelf); }

  // These two are hints, and each decision wipes them out. Say them again for as long as they hold.
  void report(uint64_t subject, Stall stall);
  void object(uint64_t subject, Objection objection);
  // The stalls that all those ranks have heard of.
  const std::map<uint64_t, Stall>& stalls() const { return stalls_; }

  void handle(const Channel& channel, int source, const Message& message);
  bool has_events() const { return !events_.empty(); }
  std::optional<Event> next_event();

 private:
  enum class Step : int64_t {
    // Up the tree.
    kOffer,
    kWithdraw,
    kReport,
    kObject,
    // Down it.
    kCommit,
    kWithdrawn,
    kStall,
    kRefuse,
  };
  using Numbers = std::array<int64_t, 4>;
  struct Neighbour {
    Channel* channel;
    int rank;
  };
  // What this rank and the ranks below it have said of one subject.
  struct Tally {
    Among among{};
    std::map<int, Window> windows;  // By child, or kSelf.
    std::set<int> withdrawing;
    bool is_passed_up = false;
  };

  static constexpr int kSelf = -1;

  bool is_root(Among among) const { return !parent_ || !reaches(*parent_, among); }
  bool reaches(const Neighbour& neighbour, Among among) const {
    return among == Among::kMesh || neighbour.channel == &row_;
  }
  void send(const Neighbour& to, Step step, uint64_t subject, Among among, Numbers numbers = {});
  void add(uint64_t subject, Among among, int from, Window window);
  void take_back(uint64_t subject, int from);
  void grant_withdrawals(uint64_t subject);
  void announce(Step step, uint64_t subject, Among among, Numbers numbers = {});

  Channel& row_;
  const Message::Type type_;
  const Among hints_;
  std::optional<Neighbour> parent_;
  std::vector<Neighbour> children_;
  std::map<uint64_t, Tally> tallies_;
  std::deque<Event> events_;

  int64_t decisions_ = 0;
  std::set<uint64_t> reported_;
  std::map<uint64_t, Stall> stalls_;
  bool has_objected_ = false;
};

}  // namespace lazyshard

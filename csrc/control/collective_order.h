#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <map>
#include <thread>

#include "csrc/control/message.h"
#include "csrc/control/write_log.h"

// Note [The program's own collectives]
// A rank that skips a backward often goes on to a collective of its own, such as an all-reduce of
// the loss, and waits there for ranks that wait for it at a fence. Neither wait can end. So each
// rank counts the collectives that it has started on each group since the last fence, and one that
// is blocked says in its heartbeat which it is in. A member of that group that has reached the next
// fence without starting as many knows that it never will. So does one that cannot read because it
// has made a write that the other has not. The counts decide, so a slow rank is never mistaken for
// a stuck one.
//
// Once a rule is broken, in that way or any other, a rank that has not yet raised the error raises
// it from the collective that it waits in, or from its next.

namespace lazyshard {

// One context's view of them. Safe to use from any thread.
class CollectiveOrder {
 public:
  explicit CollectiveOrder(WriteLog& log);
  ~CollectiveOrder();
  CollectiveOrder(const CollectiveOrder&) = delete;
  CollectiveOrder& operator=(const CollectiveOrder&) = delete;

  // Tells every context that this thread has started `op`, which must be a lasting string. `work`
  // is null if the wait is a stream's and not the host's. If `op` blocks, this makes that wait.
  static void note(const std::string& group, std::string_view op, bool blocks,
                   const c10::intrusive_ptr<c10d::Work>& work);

  // The thread that holds a fence calls these around it.
  void reach_fence(std::string_view topic);
  void pass_fence();
  // Whether this thread is in a wait that has lasted.
  void set_stalled(bool stalled);

  // A ping that names the collective, if any, which keeps that thread from the next fence.
  Message heartbeat() const;

  struct Deadlock {
    std::string mine;  // Completes "rank 0 ...".
    std::string op;
  };
  // Whether the sender of `heartbeat` and this rank wait for each other.
  std::optional<Deadlock> find_deadlock(const Message& heartbeat) const;

  // Makes the host's wait in a collective throw `error`: this one, or else the next. If the
  // program has been given an error already, only `again` ends a wait.
  void break_rule(const std::string& error, bool again);
  // The program has been given an error, so it needs no other.
  void note_told();
  bool is_told() const { return told_; }
  // The error that it has yet to be given, if any.
  std::string untold() const;
  bool is_rule_broken() const { return rule_broken_; }

  bool is_fence_thread() const;

 private:
  struct Counts {
    int64_t all = 0;
    int64_t of_fence_thread = 0;
  };
  struct Blocked {
    std::string group;
    std::string_view op;
    c10::intrusive_ptr<c10d::Work> work;
  };

  static void note_end();

  WriteLog& log_;
  int64_t fences_ = 0;
  std::string fence_;  // Its topic, while this rank is at one.
  bool stalled_ = false;
  std::thread::id fence_thread_;
  std::map<std::string, Counts> counts_;
  std::optional<Blocked> blocked_;
  std::string untold_;
  std::atomic<bool> told_ = false;
  std::atomic<bool> rule_broken_ = false;
};

}  // namespace lazyshard

#include "csrc/control/collective_order.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "csrc/compat/c10d.h"
#include "csrc/process/fork.h"
#include "csrc/process/gil.h"

namespace lazyshard {
namespace {

struct Orders {
  std::mutex& mutex = make_fork_safe_mutex();  // Guards their members too.
  std::vector<CollectiveOrder*> live;
};

// Never destroyed: a backend's threads may outlive static destructors.
Orders& orders() {
  static auto* const all = new Orders();
  return *all;
}

// Only a group's members have it registered.
bool is_member(const std::string& group) {
  try {
    return static_cast<bool>(c10d::resolve_process_group(group));
  } catch (const c10::Error&) {
    return false;
  }
}

// One without a future, such as gloo's reduce-scatter, only wraps a wait for others.
bool can_be_failed(c10d::Work& work) {
  try {
    return static_cast<bool>(work.getFuture());
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

CollectiveOrder::CollectiveOrder(WriteLog& log) : log_(log) {
  const std::lock_guard lock(orders().mutex);
  orders().live.push_back(this);
}

CollectiveOrder::~CollectiveOrder() {
  const std::lock_guard lock(orders().mutex);
  std::erase(orders().live, this);
}

void CollectiveOrder::note(const std::string& group, std::string_view op, bool blocks,
                           const c10::intrusive_ptr<c10d::Work>& work) {
  const bool can_wait = blocks && work && can_be_failed(*work);
  bool waits = false;
  bool is_broken = false;
  {
    const std::lock_guard lock(orders().mutex);
    for (CollectiveOrder* order : orders().live) {
      Counts& counts = order->counts_[group];
      ++counts.all;
      if (order->fence_thread_ == std::this_thread::get_id()) {
        ++counts.of_fence_thread;
        if (blocks) {
          order->blocked_ = Blocked{group, op, can_wait ? work : nullptr};
          is_broken = is_broken || !order->untold_.empty();
          waits = static_cast<bool>(work);
        }
      }
    }
  }
  if (!waits && !is_broken) {
    return;
  }
  // The backend may end the work after break_rule has, and wipe the error out. So only this thread
  // knows whether the program is given it.
  std::exception_ptr failure;
  try {
    if (can_wait && !is_broken) {
      const WithoutGil released;
      work->wait(kNoTimeout);
    }
  } catch (...) {
    failure = std::current_exception();
  }
  note_end();
  if (failure) {
    std::rethrow_exception(failure);
  }
}

// Throws the error that this thread has yet to be given, if any.
void CollectiveOrder::note_end() {
  std::string error;
  {
    const std::lock_guard lock(orders().mutex);
    for (CollectiveOrder* order : orders().live) {
      if (order->fence_thread_ == std::this_thread::get_id()) {
        order->blocked_.reset();
        if (!order->untold_.empty()) {
          error = std::exchange(order->untold_, {});
          order->told_ = true;
        }
      }
    }
  }
  TORCH_CHECK_WITH(DistError, error.empty(), error);
}

void CollectiveOrder::reach_fence(std::string_view topic) {
  const std::lock_guard lock(orders().mutex);
  fence_ = topic;
  blocked_.reset();
}

void CollectiveOrder::pass_fence() {
  const std::lock_guard lock(orders().mutex);
  fence_.clear();
  ++fences_;
  fence_thread_ = std::this_thread::get_id();
  counts_.clear();
}

void CollectiveOrder::set_stalled(bool stalled) {
  const std::lock_guard lock(orders().mutex);
  stalled_ = fence_thread_ == std::this_thread::get_id() ? stalled : stalled_;
}

Message CollectiveOrder::heartbeat() const {
  const std::lock_guard lock(orders().mutex);
  if (!blocked_ || !counts_.contains(blocked_->group)) {
    return {};
  }
  return {.epoch = fences_,
          .number = counts_.at(blocked_->group).of_fence_thread,
          .writes = log_.writes(),
          .text = c10::str(blocked_->op, " ", blocked_->group)};
}

std::optional<CollectiveOrder::Deadlock> CollectiveOrder::find_deadlock(
    const Message& heartbeat) const {
  const size_t space = heartbeat.text.find(' ');
  if (space == std::string::npos) {
    return std::nullopt;
  }
  const std::string op = heartbeat.text.substr(0, space);
  const std::string group = heartbeat.text.substr(space + 1);
  std::unique_lock lock(orders().mutex);
  const auto counts = counts_.find(group);
  const bool is_behind = heartbeat.epoch == fences_ &&
                         heartbeat.number > (counts != counts_.end() ? counts->second.all : 0);
  const std::string fence = fence_;
  const bool has_written_more =
      stalled_ && 0 <= heartbeat.writes && heartbeat.writes < log_.writes();
  lock.unlock();
  if (!is_behind || (fence.empty() && !has_written_more) || !is_member(group)) {
    return std::nullopt;
  }
  if (!fence.empty()) {
    return Deadlock{"is at " + fence, op};
  }
  const std::vector<std::string> journal = log_.journal();
  const int64_t first = std::ssize(journal) - (log_.writes() - heartbeat.writes);
  const bool is_listed = 0 <= first && first < std::ssize(journal);
  return Deadlock{
      c10::str("made ",
               is_listed ? journal[first].substr(0, journal[first].rfind('\t')) : "a write",
               " and waits for the others to,"),
      op};
}

void CollectiveOrder::note_told() {
  const std::lock_guard lock(orders().mutex);
  told_ = true;
  untold_.clear();
}

std::string CollectiveOrder::untold() const {
  const std::lock_guard lock(orders().mutex);
  return untold_;
}

bool CollectiveOrder::is_fence_thread() const {
  const std::lock_guard lock(orders().mutex);
  return fence_thread_ == std::this_thread::get_id();
}

void CollectiveOrder::break_rule(const std::string& error, bool again) {
  std::optional<Blocked> blocked;
  {
    const std::lock_guard lock(orders().mutex);
    rule_broken_ = true;
    if (!told_ || again) {
      blocked.swap(blocked_);
    }
    untold_ = told_ ? "" : error;
  }
  if (blocked && blocked->work) {
    const c10::SourceLocation here{__func__, __FILE__, __LINE__};
    compat::fail_work(*blocked->work, std::make_exception_ptr(c10::DistError(here, error)));
  }
}

}  // namespace lazyshard

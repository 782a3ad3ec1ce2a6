#include "communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <map>

#include "csrc/compat/c10d.h"
#include "csrc/device/no_dispatch_guard.h"
#include "fallback.h"
#include "memory.h"

namespace sim {
namespace {

// The names of those that have had no abort or shutdown.
struct OpenSplits {
  std::mutex mutex;
  std::map<const Communicator*, std::string> names;

  std::optional<std::string> take(const Communicator* communicator) {
    const std::lock_guard lock(mutex);
    auto entry = names.extract(communicator);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }
};

OpenSplits& open_splits() {
  static auto* const instance = new OpenSplits;
  return *instance;
}

void report_open(const std::string& name) {
  keep_violation(c10::str("the communicator '", name, "' ended with no abort or shutdown."));
}

struct PeerIsGone : std::exception {};

}  // namespace

class Communicator::Worker {
 public:
  Worker(c10::intrusive_ptr<c10d::Backend> gloo, bool spins)
      : gloo_(std::move(gloo)), spins_(spins) {}

  c10d::Backend& gloo() const { return *gloo_; }

  void submit(Collective collective) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!aborted_, "sim: the communicator was aborted");
    start_job(collective.job);
    queue_.push_back(std::move(collective));
    changed_.notify_all();
  }

  void abort() {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    for (const Collective& collective : queue_) {
      finish_job(collective.job, nullptr);
    }
    changed_.notify_all();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return aborted_ || queue_.empty(); });
  }

  // False if the thread is stuck on a peer.
  bool stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    return changed_.wait_for(lock, std::chrono::seconds(aborted_ ? 0 : 1),
                             [&] { return queue_.empty(); });
  }

  void serve() {
    const lazyshard::NoDispatchGuard hidden;
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
      if (queue_.empty()) {
        return;
      }
      const Collective& collective = queue_.front();
      const bool skip = aborted_;
      lock.unlock();
      finish_job(collective.job, skip ? nullptr : attempt(collective));
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

 private:
  std::exception_ptr attempt(const Collective& collective) {
    try {
      wait_for_jobs_before(collective.job);
      check_agreement(collective.signature);
      const std::vector<at::Tensor> received = exchange(collective.sent);
      const std::lock_guard lock(mutex_);
      if (!aborted_) {
        collective.deliver(received);
      }
      return nullptr;
    } catch (const PeerIsGone&) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return aborted_; });
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  at::Tensor all_gather(at::Tensor mine) {
    if (gloo_->getSize() == 1 || mine.numel() == 0) {
      return mine.expand({gloo_->getSize(), mine.numel()});
    }
    at::Tensor all = at::empty({gloo_->getSize() * mine.numel()}, at::kByte);
    try {
      lazyshard::compat::all_gather_single(*gloo_, all, mine)->wait();
    } catch (const std::exception&) {
      if (spins_) {
        throw PeerIsGone();
      }
      throw;
    }
    return all.view({gloo_->getSize(), mine.numel()});
  }

  // NCCL would hang, or mix up the data.
  void check_agreement(const std::string& signature) {
    constexpr size_t kShown = 160;
    constexpr size_t kLength = 200;
    const std::string mine =
        signature.size() <= kShown
            ? signature
            : c10::str(signature.substr(0, kShown), "... #", std::hash<std::string>()(signature));
    const at::Tensor padded = at::zeros({kLength}, at::kByte);
    mine.copy(static_cast<char*>(padded.data_ptr()), kLength - 1);
    const at::Tensor all = all_gather(padded);
    ++count_;
    for (int rank = 0; rank < gloo_->getSize(); ++rank) {
      const char* const theirs = static_cast<const char*>(all.const_data_ptr()) + rank * kLength;
      if (mine != theirs) {
        violation(c10::str("collective mismatch: number ", count_, " on this communicator is ",
                           mine, " on rank ", gloo_->getRank(), " but ", theirs, " on rank ", rank,
                           "."));
      }
    }
  }

  std::vector<at::Tensor> exchange(const std::vector<Footprint>& sent) {
    std::vector<int64_t> sizes(sent.size());
    std::ranges::transform(sent, sizes.begin(), &Footprint::extent);
    const at::Tensor mine = at::empty({c10::sum_integers(sizes)}, at::kByte);
    auto* next = static_cast<std::byte*>(mine.data_ptr());
    for (const Footprint& bytes : sent) {
      next = std::copy_n(twin_of(bytes.begin()), bytes.extent(), next);
    }
    return sent.empty() ? std::vector<at::Tensor>() : all_gather(mine).split_with_sizes(sizes, 1);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  const bool spins_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Collective> queue_;
  bool stopping_ = false;
  bool aborted_ = false;
  int64_t count_ = 0;
};

Communicator::Communicator(c10::intrusive_ptr<c10d::Backend> gloo, bool spins)
    : worker_(std::make_unique<Worker>(std::move(gloo), spins)),
      thread_(&Worker::serve, worker_.get()) {}

Communicator::~Communicator() {
  if (const auto name = open_splits().take(this)) {
    report_open(*name);
  }
  if (worker_->stop()) {
    thread_.join();
    return;
  }
  // An absent peer must not hang the exit, so the thread keeps what it is using.
  worker_.release()->abort();
  thread_.detach();
}

c10d::Backend& Communicator::gloo() const { return worker_->gloo(); }

void Communicator::submit(Collective collective) { worker_->submit(std::move(collective)); }

void Communicator::abort() {
  open_splits().take(this);
  worker_->abort();
}

void Communicator::shutdown() {
  worker_->drain();
  abort();
}

void Communicator::note_split(const std::string& name) {
  const std::lock_guard lock(open_splits().mutex);
  open_splits().names[this] = name;
}

void Communicator::check_that_splits_have_ended() {
  const std::lock_guard lock(open_splits().mutex);
  for (const auto& [communicator, name] : open_splits().names) {
    report_open(name);
  }
}

}  // namespace sim

#include "csrc/control/teardown.h"

#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <semaphore>

#include "csrc/control/watchdog.h"
#include "csrc/store/shard_store.h"

namespace lazyshard {
namespace {

struct EndCounter final : c10d::Backend {
  EndCounter() : c10d::Backend(0, 2) {}

  const std::string getBackendName() const override { return "counter"; }
  void abort() override {
    ++aborts;
    aborted.release();
  }
  void shutdown() override { ++shutdowns; }

  std::atomic<int> aborts = 0;
  std::atomic<int> shutdowns = 0;
  std::counting_semaphore<> aborted{0};
};

struct FixedWork final : c10d::Work {
  explicit FixedWork(bool has_ended) : has_ended(has_ended) {}

  bool isCompleted() override { return has_ended; }

  bool has_ended;
};

struct Watched {
  explicit Watched(Teardown& teardown, bool may_abort = true)
      : communicator(std::make_shared<Communicator>(backend, at::kCPU, may_abort)) {
    teardown.add(communicator);
  }
  void launch(bool ends = false) const {
    communicator->launch(
        [&](c10d::Backend& /*backend*/) { return c10::make_intrusive<FixedWork>(ends); });
  }
  std::pair<int, int> aborts_and_shutdowns() const { return {backend->aborts, backend->shutdowns}; }

  c10::intrusive_ptr<EndCounter> backend = c10::make_intrusive<EndCounter>();
  CommunicatorPtr communicator;
};

TEST(Teardown, AFailureAbortsTheBusyAndLeavesTheIdleUntilTheEnd) {
  Teardown teardown(std::chrono::milliseconds(50));
  const Watched idle(teardown);
  const Watched busy(teardown);
  idle.launch(/*ends=*/true);  // Though nobody has waited for it.
  EXPECT_FALSE(idle.communicator->is_busy());
  busy.launch();
  teardown.after_failure("rank 1 is gone.");
  EXPECT_TRUE(teardown.may_have_aborted());
  EXPECT_THROW(idle.launch(), c10::DistError);
  EXPECT_TRUE(busy.backend->aborted.try_acquire_for(std::chrono::seconds(20)));
  EXPECT_TRUE(teardown.was_busy());
  EXPECT_EQ(idle.backend->aborts, 0);
  teardown.close(/*together=*/true);
  EXPECT_EQ(idle.aborts_and_shutdowns(), std::pair(1, 0));
  EXPECT_EQ(busy.aborts_and_shutdowns(), std::pair(1, 0));
}

// The weights can be saved after those, and a step that is enqueued needs its gradients whole.
TEST(Teardown, CtrlCAndADisagreementAbortNothing) {
  ShardStore log;
  CollectiveOrder order(log);
  Teardown teardown(std::chrono::milliseconds(0));
  Watchdog watchdog(0, order, teardown);
  const Watched busy(teardown);
  busy.launch();
  watchdog.report("rank 1 was interrupted.", Fault::kInterrupt);
  EXPECT_NO_THROW(busy.launch());
  EXPECT_FALSE(watchdog.has_cut_collective());
  watchdog.report("rank 1 is gone.");
  EXPECT_TRUE(busy.backend->aborted.try_acquire_for(std::chrono::seconds(20)));
  EXPECT_TRUE(watchdog.has_cut_collective());
}

TEST(Teardown, OnlyRanksThatCloseTogetherShutDown) {
  for (const bool together : {false, true}) {
    Teardown teardown;
    const Watched watched(teardown);
    teardown.close(together);
    EXPECT_EQ(watched.aborts_and_shutdowns(), together ? std::pair(0, 1) : std::pair(1, 0));
  }
}

TEST(Teardown, NoAbortReachesTheProgramsOwnCommunicator) {
  Teardown teardown(std::chrono::milliseconds(0));
  Watched sharing(teardown, /*may_abort=*/false);
  sharing.launch();
  teardown.after_failure("rank 1 is gone.");
  teardown.close(/*together=*/false);
  EXPECT_EQ(sharing.aborts_and_shutdowns(), std::pair(0, 0));
  const c10::weak_intrusive_ptr<EndCounter> backend(std::exchange(sharing.backend, {}));
  sharing.communicator.reset();
  EXPECT_FALSE(backend.expired());  // NCCL's destructor would abort too.
}

}  // namespace
}  // namespace lazyshard

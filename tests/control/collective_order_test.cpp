#include "csrc/control/collective_order.h"

#include <gtest/gtest.h>

#include "csrc/store/shard_store.h"

namespace lazyshard {
namespace {

// The rule breaks just as the collective ends, and the backend's word is the last.
class EndingWork final : public c10d::Work {
 public:
  explicit EndingWork(CollectiveOrder& order) : order_(order) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (!isCompleted()) {
      order_.break_rule("broken", /*again=*/false);
      finish();
    }
    return Work::wait(timeout);
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
  }

 private:
  CollectiveOrder& order_;
};

}  // namespace

TEST(CollectiveOrder, AnErrorIsNotLostToACollectiveThatEndsAtThatMoment) {
  ShardStore log;
  CollectiveOrder order(log);
  order.pass_fence();
  const auto barrier = [&] {
    const auto work = c10::make_intrusive<EndingWork>(order);
    CollectiveOrder::note("group", "barrier", /*blocks=*/true, work);
    work->wait(kNoTimeout);
  };
  EXPECT_THROW(barrier(), c10::DistError);
  EXPECT_NO_THROW(barrier());
}

}  // namespace lazyshard

#include <random>

#include "tests/thread_ranks.h"

namespace lazyshard {

// Each rank skips some of the subjects, offers some early and sleeps at random. Whatever comes of
// that, every rank must launch the same offers in the same order, and undo the rest.
TEST(Offers, AreLaunchedEverywhereInOneOrderOrNowhere) {
  for (const int size : {1, 2, 3, 6}) {
    std::vector<std::vector<uint64_t>> launched(size);
    std::atomic<int> declined = 0;
    std::atomic<int> undone = 0;
    on_thread_ranks(size, [&](ShardingContext& context) {
      Runtime& runtime = context.runtime();
      std::mt19937 random(100 * size + context.rank());
      std::deque<TransferPtr> open;
      const auto wait_until_open_are = [&](size_t count) {
        for (; open.size() > count; open.pop_front()) {
          if (open.front()) {
            runtime.channel.await(*open.front(), "for a test");
          }
          declined += !open.front() || open.front()->was_declined() ? 1 : 0;
        }
      };
      for (uint64_t subject = 0; subject < 200; ++subject) {
        const auto launch = [&log = launched[context.rank()], subject] {
          log.push_back(subject);
          return nullptr;
        };
        if (subject < 20 || random() % 40 > 0) {
          open.push_back(runtime.mesh.offers().propose({subject}, std::chrono::seconds(10),
                                                       at::kCPU, launch, [&] { ++undone; }));
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(random() % 50 == 0 ? 15 : 0));
        wait_until_open_are(random() % 3);
        if (subject % 20 == 19) {
          wait_until_open_are(0);
          runtime.fences.fence("a test", Phase::kForward);
        }
      }
    });
    EXPECT_EQ(std::ranges::count(launched, launched.front()), size);
    EXPECT_EQ(std::ranges::count_if(launched.front(), [](uint64_t n) { return n < 20; }), 20);
    EXPECT_EQ(declined > 0, size > 1);
    EXPECT_EQ(undone, declined);
  }
}

}  // namespace lazyshard

#include "csrc/control/agreement.h"

#include "tests/thread_ranks.h"

namespace lazyshard {

TEST(FenceVote, MergesFlagsOfAnyLength) {
  for (const int size : {1, 2, 5}) {
    on_thread_ranks(size, [&](ShardingContext& context) {
      for (const size_t count : {size_t{7}, size_t{50000}}) {
        std::vector<bool> flags(count);
        flags[count - 1 - context.rank()] = true;
        const FenceVote all =
            vote(context.runtime().channel, context.runtime().store, "a test", 0, {flags, 42});
        EXPECT_EQ(std::count(all.flags.end() - size, all.flags.end(), true), size);
        EXPECT_EQ(std::count(all.flags.begin(), all.flags.end(), true), size);
        EXPECT_EQ(all.trace, 42);
      }
      EXPECT_EQ(vote(context.runtime().channel, context.runtime().store, "a test", 0,
                     {{}, context.rank()})
                    .trace.has_value(),
                size == 1);
    });
  }
}

TEST(Agreement, TakesTheLowestRanksText) {
  on_thread_ranks(4, [](ShardingContext& context) {
    EXPECT_EQ(first_text(context.runtime().channel,
                         context.rank() < 2 ? "" : std::string(context.rank(), 'x')),
              "xx");
    EXPECT_EQ(first_text(context.runtime().channel, ""), "");
  });
}

}  // namespace lazyshard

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

TEST(Agreement, GivesEveryRankTheSameBits) {
  for (const int size : {1, 3, 4, 5, 7}) {
    on_thread_ranks(size, [&](ShardingContext& context) {
      Channel& channel = context.runtime().channel;
      std::array<double, 2> sums{1.0 * (1 << context.rank()), 0.1 / (1 + context.rank())};
      all_reduce<double>(channel, sums, std::plus<>(), "in a test");
      EXPECT_EQ(sums[0], (1 << size) - 1);
      std::array<double, 2> range{sums[1], -sums[1]};
      all_reduce<double>(channel, range, std::ranges::max, "in a test");
      EXPECT_EQ(range[0], -range[1]);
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

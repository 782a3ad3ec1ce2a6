#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <latch>

#include "csrc/runtime/setup/sharding.h"
#include "tests/thread_ranks.h"

namespace lazyshard {

TEST(ShardingContext, ALaggingRankReadsTheVersionOfItsOwnPlace) {
  std::latch ahead(2);
  on_thread_ranks(3, [&](ShardingContext& context) {
    const at::Tensor values = at::arange(10, at::kFloat);
    at::Tensor tensor = shard_alone(context, values);
    if (context.rank() == 0) {
      ahead.wait();
      EXPECT_TRUE(tensor.equal(values));
    }
    tensor.add_(1);
    if (context.rank() == 0) {
      EXPECT_TRUE(tensor.equal(values + 1));
    }
    tensor.mul_(2);
    tensor.reset();
    if (context.rank() != 0) {
      ahead.count_down();
    }
  });
}

TEST(ShardingContext, AShardLastsUntilEveryRankHasFreedIt) {
  on_thread_ranks(2, [](ShardingContext& context) {
    at::Tensor tensor = shard_alone(context, at::ones({4}));
    if (context.rank() == 1) {
      tensor.reset();
    }
    context.runtime().fences.fence("one", Phase::kForward);
    if (context.rank() == 0) {
      EXPECT_EQ(tensor.sum().item<float>(), 4);
      tensor.reset();
    }
    EXPECT_FALSE(context.runtime().store.empty());
    context.runtime().fences.fence("two", Phase::kForward);
    EXPECT_TRUE(context.runtime().store.empty());
  });
}

TEST(ShardingContext, AVoteReleasesFreedShardsBeforeTheNextFence) {
  on_thread_ranks(4, [](ShardingContext& context) {
    at::Tensor dropped = shard_alone(context, at::ones({8}));
    const at::Tensor kept = shard_alone(context, at::ones({8}));
    dropped.reset();
    ASSERT_EQ(context.runtime().store.freed().size(), 1);
    kept.sum();
    for (int tick = 0; tick < 1000 && !context.runtime().store.freed().empty(); ++tick) {
      std::this_thread::sleep_for(kTick);
    }
    EXPECT_TRUE(context.runtime().store.freed().empty());
  });
}

TEST(ShardingContext, RanksAtDifferentFencesAllSayWhich) {
  on_thread_ranks(3, [](ShardingContext& context) {
    try {
      context.runtime().fences.fence(context.rank() == 2 ? "b" : "a", Phase::kForward);
      ADD_FAILURE() << "no error";
    } catch (const c10::DistError& error) {
      EXPECT_NE(error.msg().find("rank 0 is at a while rank 2 is at b"), std::string::npos)
          << error.msg();
    }
  });
}

TEST(ShardingContext, SeveralThreadsPinThroughOneSmallCache) {
  on_thread_ranks(2, [](ShardingContext& context) {
    ModelSpec spec;
    for (int index = 0; index < 8; ++index) {
      spec.parameters.push_back({c10::str("layers.", index, ".w"), at::ones({100}) * index});
    }
    shard_model(context, spec, {.transport = "c10d", .max_gathered_bytes = 1024});
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::vector<std::jthread> readers;
      for (int step = 1; step < 8; step += 2) {
        readers.emplace_back([&, step] {
          for (int turn = 0; turn < 24; ++turn) {
            const int a = turn * step % 8;
            const int b = (a + step) % 8;
            const at::Tensor sum = spec.parameters[a].tensor + spec.parameters[b].tensor;
            EXPECT_TRUE(sum.eq(a + b).all().item<bool>());
          }
        });
      }
      context.runtime().fences.fence("a fence beside the readers", Phase::kForward);
    }
  });
}

}  // namespace lazyshard

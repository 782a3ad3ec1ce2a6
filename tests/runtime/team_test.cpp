#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <future>
#include <latch>

#include "csrc/runtime/round.h"
#include "csrc/runtime/sharding.h"
#include "tests/thread_ranks.h"

namespace lazyshard {

TEST(Team, ALaggingRankReadsTheVersionOfItsOwnPlace) {
  std::latch ahead(2);
  on_thread_ranks(3, [&](Team& team) {
    const at::Tensor values = at::arange(10, at::kFloat);
    at::Tensor tensor = shard_alone(team, values);
    if (team.rank() == 0) {
      ahead.wait();
      EXPECT_TRUE(tensor.equal(values));
    }
    tensor.add_(1);
    if (team.rank() == 0) {
      EXPECT_TRUE(tensor.equal(values + 1));
    }
    tensor.mul_(2);
    tensor.reset();
    if (team.rank() != 0) {
      ahead.count_down();
    }
  });
}

TEST(Team, AShardLastsUntilEveryRankHasFreedIt) {
  on_thread_ranks(2, [](Team& team) {
    at::Tensor tensor = shard_alone(team, at::ones({4}));
    if (team.rank() == 1) {
      tensor.reset();
    }
    team.fence("one", Phase::kForward);
    if (team.rank() == 0) {
      EXPECT_EQ(tensor.sum().item<float>(), 4);
      tensor.reset();
    }
    EXPECT_FALSE(team.ledger().empty());
    team.fence("two", Phase::kForward);
    EXPECT_TRUE(team.ledger().empty());
  });
}

TEST(Team, AVoteReleasesFreedShardsBeforeTheNextFence) {
  on_thread_ranks(4, [](Team& team) {
    at::Tensor dropped = shard_alone(team, at::ones({8}));
    const at::Tensor kept = shard_alone(team, at::ones({8}));
    dropped.reset();
    ASSERT_EQ(team.ledger().freed().size(), 1);
    kept.sum();
    for (int tick = 0; tick < 1000 && !team.ledger().freed().empty(); ++tick) {
      std::this_thread::sleep_for(kTick);
    }
    EXPECT_TRUE(team.ledger().freed().empty());
  });
}

TEST(Team, RanksAtDifferentFencesAllSayWhich) {
  on_thread_ranks(3, [](Team& team) {
    try {
      team.fence(team.rank() == 2 ? "b" : "a", Phase::kForward);
      ADD_FAILURE() << "no error";
    } catch (const c10::DistError& error) {
      EXPECT_NE(error.msg().find("rank 0 is at a while rank 2 is at b"), std::string::npos)
          << error.msg();
    }
  });
}

TEST(Team, SeveralThreadsPinThroughOneSmallWindow) {
  on_thread_ranks(2, [](Team& team) {
    Manifest manifest{.transport = Transport::kC10d, .max_gathered_bytes = 1024};
    for (int index = 0; index < 8; ++index) {
      manifest.parameters.push_back({c10::str("'layers.", index, ".w'"), at::ones({100}) * index});
    }
    shard_model(team, manifest);
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::vector<std::jthread> readers;
      for (int step = 1; step < 8; step += 2) {
        readers.emplace_back([&, step] {
          for (int turn = 0; turn < 24; ++turn) {
            const int a = turn * step % 8;
            const int b = (a + step) % 8;
            const at::Tensor sum = manifest.parameters[a].tensor + manifest.parameters[b].tensor;
            EXPECT_TRUE(sum.eq(a + b).all().item<bool>());
          }
        });
      }
      team.fence("a fence beside the readers", Phase::kForward);
    }
  });
}

void expect_averaged_gradients(Transport transport) {
  on_thread_ranks(3, [&](Team& team) {
    const at::Tensor values = at::arange(100003, at::kFloat) / 1000;
    const at::Tensor weight = values.clone().requires_grad_();
    shard_model(team, {.parameters = {{"'weight'", weight}}, .transport = transport});
    for (int round = 1; round <= 3; ++round) {
      const at::Tensor loss = (weight.square() * team.rank()).sum();
      Round backward(team.shared_from_this(), {loss});
      loss.backward();
      backward.finish(true);
      ASSERT_NE(ShardedStorage::of(weight.grad()), nullptr);
      EXPECT_TRUE(at::allclose(weight.grad(), 2 * round * values));
    }
  });
}

TEST(Round, AveragesGradientsOverC10d) { expect_averaged_gradients(Transport::kC10d); }
TEST(Round, AveragesGradientsInSharedMemory) { expect_averaged_gradients(Transport::kShm); }
// The tsan preset leaves this out: gloo's reduce-scatter frees its buffers on its own threads.
TEST(Round, AveragesGradientsByTheBackend) { expect_averaged_gradients(Transport::kBackend); }

}  // namespace lazyshard

// Every transport that the factory knows must pass these.

#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <c10/util/env.h>

#include <latch>

#include "csrc/runtime/reduce/backward_pass.h"
#include "csrc/runtime/setup/sharding.h"
#include "csrc/transport/request.h"
#include "tests/thread_ranks.h"

namespace lazyshard {

class EachTransport : public testing::TestWithParam<std::string_view> {
 protected:
  // Some leave a rank with nothing, and the last takes several frames and buckets.
  static constexpr std::array<int64_t, 5> kSizes{1, 7, 300, 70001, 400003};

  void SetUp() override { c10::utils::set_env("LAZYSHARD_TRANSPORT", GetParam().data()); }
  void TearDown() override { c10::utils::set_env("LAZYSHARD_TRANSPORT", ""); }

  static at::Tensor values_of(size_t index) {
    return at::arange(kSizes.at(index), at::kFloat).remainder(251) + static_cast<int64_t>(index);
  }

  static std::vector<at::Tensor> make_model(ShardingContext& context) {
    ModelSpec model;
    std::vector<at::Tensor> weights;
    for (size_t index = 0; index < kSizes.size(); ++index) {
      weights.push_back(values_of(index).mul(context.rank() == 0 ? 1 : 0).requires_grad_());
      model.parameters.push_back({c10::str("layers.", index, ".weight"), weights.back()});
    }
    shard_model(context, model, {.max_gathered_bytes = 1700000});
    return weights;
  }

  static Shard& shard_of(const at::Tensor& tensor) { return ShardedStorage::of(tensor)->shard(); }
};

TEST_P(EachTransport, OneRankReadsAloneInTheDtypeThatItAsksFor) {
  std::latch done(3);
  on_thread_ranks(3, [&](ShardingContext& context) {
    const std::vector<at::Tensor> weights = make_model(context);
    for (size_t index = 0; context.rank() == 1 && index < weights.size(); ++index) {
      for (const c10::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
        Shard& shard = shard_of(weights[index]);
        const at::Tensor out = allocate_bytes(64 + kSizes[index] * size_of(dtype), at::kCPU);
        const ReadTarget target{&shard, 64, dtype};
        Channel& channel = context.runtime().channel;
        channel.await(*request(channel, context.runtime().client, {&target, 1}, out), "");
        EXPECT_TRUE(out.slice(0, 64).view(dtype).equal(values_of(index).to(dtype)));
      }
    }
    done.arrive_and_wait();
  });
}

TEST_P(EachTransport, GathersFollowWritesEvenIfARankLeavesThePlan) {
  for (const int size : {2, 3}) {
    on_thread_ranks(size, [&](ShardingContext& context) {
      const c10::NoGradGuard no_grad;
      const std::vector<at::Tensor> weights = make_model(context);
      for (int epoch = 0; epoch < 5; ++epoch) {
        const size_t count = epoch == 3 && context.rank() == 1 ? 0 : weights.size();
        for (size_t index = 0; index < count; ++index) {
          EXPECT_TRUE(weights[index].equal(values_of(index) + epoch));
        }
        context.runtime().fences.enter_scope("a step");
        for (const at::Tensor& weight : weights) {
          weight.add_(1);
        }
        context.runtime().fences.leave_scope(true);
      }
      EXPECT_GT(shard_of(weights[0]).counters->planned_gathers, 0);
    });
  }
}

TEST_P(EachTransport, ReducesSlicesWithZerosForWhatARankLacks) {
  on_thread_ranks(3, [&](ShardingContext& context) {
    const std::vector<at::Tensor> weights = make_model(context);
    const int rank = context.rank();
    std::vector<GradSlice> bucket;
    for (size_t index = 0; index < 4; ++index) {
      const ChunkLayout& layout = shard_of(weights[index]).layout;
      bucket.push_back({rank == 0 ? at::Tensor() : values_of(index) * rank,
                        at::full({layout.length(rank)}, 10.0F), at::kFloat, layout, 0,
                        layout.chunk(), /*accumulate=*/index % 2 == 1});
    }
    Transport& transport = *shard_of(weights[0]).gather.unit->transport;
    context.runtime().channel.await(*transport.reduce_scatter(bucket), "");
    for (size_t index = 0; index < bucket.size(); ++index) {
      const GradSlice& slice = bucket[index];
      const at::Tensor mean =
          values_of(index).narrow(0, slice.layout.begin(rank), slice.layout.length(rank));
      EXPECT_TRUE(at::allclose(slice.out, mean + (slice.accumulate ? 10 : 0)));
    }
  });
}

TEST_P(EachTransport, ABackwardAccumulatesBesideReaders) {
  on_thread_ranks(3, [&](ShardingContext& context) {
    const std::vector<at::Tensor> weights = make_model(context);
    std::vector<std::jthread> readers;
    for (const size_t index : {size_t{2}, size_t{3}}) {
      readers.emplace_back([index, weight = weights[index].detach()](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          EXPECT_TRUE(weight.equal(values_of(index)));
          EXPECT_GT(weight.norm().item<float>(), 0);
        }
      });
    }
    for (int pass = 1; pass <= 3; ++pass) {
      at::Tensor loss = at::full({}, 0.0F);
      for (const at::Tensor& weight : weights) {
        loss = loss + (weight.square() * context.rank()).sum();
      }
      BackwardPass backward(context.shared_from_this(), {loss});
      loss.backward();
      backward.finish(true);
      for (size_t index = 0; index < weights.size(); ++index) {
        ASSERT_NE(ShardedStorage::of(weights[index].grad()), nullptr);
        EXPECT_TRUE(at::allclose(weights[index].grad(), 2 * pass * values_of(index)));
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Transport, EachTransport, testing::ValuesIn(TransportFactory::kHostNames),
                         [](const auto& info) {
                           return std::string(info.param.substr(info.param.starts_with('_')));
                         });

}  // namespace lazyshard

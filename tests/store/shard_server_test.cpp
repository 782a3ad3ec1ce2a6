#include <ATen/ops/arange.h>

#include <latch>
#include <random>

#include "csrc/control/exchange.h"
#include "csrc/runtime/setup/sharding.h"
#include "tests/thread_ranks.h"

namespace lazyshard {

TEST(ReadRequest, SurvivesEncoding) {
  const ReadRequest request{1.5, tags::kFirstReply, 3, 4, 5, 6, {{7, {8, 9}, at::kHalf}}, "w"};
  EXPECT_EQ(ReadRequest::from_message(request.to_message()), request);
  const ReadRequest rows{
      .tag = tags::kFirstReply, .items = request.items, .ranges = {{1, 2}, {5, 3}}};
  Message message = rows.to_message();
  EXPECT_EQ(ReadRequest::from_message(message), rows);
  message.words.pop_back();
  EXPECT_EQ(ReadRequest::from_message(message), std::nullopt);
}

TEST(ShardServer, TheReaderNamesATensorThatItsOwnerNoLongerHas) {
  on_thread_ranks(2, [&](ShardingContext& context) {
    Runtime& runtime = context.runtime();
    if (context.rank() == 1) {
      const ReadRequest request{
          .tag = tags::kFirstReply, .items = {{-1, {}, at::kFloat}}, .newest = "head.weight"};
      runtime.channel.post(0, request.to_message());
    }
    try {
      Exchange never(runtime.channel);
      never.receive(1 - context.rank(), tags::kFirstReply, {never.scratch(1), 1});
      runtime.channel.await(never, "for the refusal");
      ADD_FAILURE() << "the read was answered";
    } catch (const c10::DistError& error) {
      EXPECT_NE(error.msg().find("rank 1 read head.weight after rank 0"), std::string::npos)
          << error.msg();
    }
  });
}

// Rank 1 sends well-formed messages with wild contents. Each is answered with the shard's own
// bytes, ignored, or ends the job with an error.
TEST(ShardServer, WildContentsNeverReachOutsideAShard) {
  for (int seed = 0; seed < 12; ++seed) {
    std::latch sent(2);
    on_thread_ranks(2, [&](ShardingContext& context) {
      const at::Tensor values = at::arange(10, at::kFloat);
      const at::Tensor tensor = shard_alone(context, values);
      const Shard& shard = ShardedStorage::of(tensor)->shard();
      std::mt19937_64 random(seed);
      const auto near = [&](int64_t good) {
        const std::array<int64_t, 5> wild{-1, 2 << 24, INT64_MIN, INT64_MAX,
                                          static_cast<int64_t>(random())};
        return random() % 24 > 0 ? good : wild[random() % wild.size()];
      };
      for (int count = 0; context.rank() == 1 && count < 20; ++count) {
        const auto dtype = static_cast<c10::ScalarType>(random() % 3 > 0 ? 6 : random() % 30);
        const ReadRequest request{
            .norm_order = random() % 2 > 0 ? std::optional(2.0) : std::nullopt,
            .tag = 2 * tags::kFirstReply - 1 - count,
            .epoch = context.runtime().store.epoch(),
            .items = {random() % 3, {shard.id(), shard.version(), dtype}}};
        Message message = request.to_message();
        message.type = random() % 4 > 0 ? message.type : static_cast<Message::Type>(random() % 6);
        for (int64_t* word : {&message.epoch, &message.number, &message.writes}) {
          *word = near(*word);
        }
        std::ranges::transform(message.words, message.words.begin(), near);
        try {
          context.runtime().channel.post(0, message);
        } catch (const c10::DistError&) {  // An earlier one has ended the job.
        }
      }
      try {
        EXPECT_TRUE(tensor.equal(values));
      } catch (const c10::DistError& error) {
        EXPECT_TRUE(error.msg().starts_with("lazyshard: rank")) << error.msg();
      }
      sent.arrive_and_wait();
      context.runtime().watchdog.report("the test is over");
    });
  }
}

}  // namespace lazyshard

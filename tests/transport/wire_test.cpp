#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/randn.h>

#include <latch>
#include <random>

#include "csrc/runtime/sharding.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/meeting.h"
#include "csrc/transport/norms.h"
#include "tests/thread_ranks.h"

namespace lazyshard {

TEST(Message, SurvivesEncoding) {
  const Message message{
      Message::Type::kNorm, 3, 4, 5, 1.5, {{7, {8, 9}, 6}, {10, {11, 12}, 5}}, "text"};
  EXPECT_EQ(decode(encode(message)), message);
  const Message rambling{.type = Message::Type::kAbort, .text = std::string(100000, 'x')};
  EXPECT_EQ(encode(rambling).size(), Message::kMaxBytes);
}

TEST(Message, DamagedBytesNeverDecodeToMoreThanThereIs) {
  std::mt19937 random(0);
  const std::vector<std::byte> good =
      encode({Message::Type::kRead, 1, 2, 3, 0, {{4, {5, 6}}}, "ab"});
  int refused = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::vector<std::byte> bytes = good;
    bytes[random() % bytes.size()] = static_cast<std::byte>(random());
    bytes.resize(bytes.size() - random() % 2 * (random() % bytes.size()));
    const std::optional<Message> message = decode(bytes);
    refused += message ? 0 : 1;
    ASSERT_TRUE(!message || encode(*message).size() <= bytes.size());
  }
  EXPECT_GT(refused, 10000);
}

// Rank 1 sends well-formed messages with wild contents. Each is answered with the shard's own
// bytes, ignored, or ends the job with an error.
TEST(Message, WildContentsNeverReachOutsideAShard) {
  for (int seed = 0; seed < 12; ++seed) {
    std::latch sent(2);
    on_thread_ranks(2, [&](Team& team) {
      const at::Tensor values = at::arange(10, at::kFloat);
      const at::Tensor tensor = shard_alone(team, values);
      const Shard& shard = ShardedStorage::of(tensor)->shard();
      std::mt19937_64 random(seed);
      const auto near = [&](int64_t good) {
        const std::array<int64_t, 5> wild{-1, 2 << 24, INT64_MIN, INT64_MAX,
                                          static_cast<int64_t>(random())};
        return random() % 24 > 0 ? good : wild[random() % wild.size()];
      };
      for (int count = 0; team.rank() == 1 && count < 20; ++count) {
        const auto type = static_cast<Message::Type>(random() % 5);
        const int64_t dtype = near(static_cast<int64_t>(random() % 3 > 0 ? 6 : random() % 30));
        const Wanted wanted{near(shard.id), {near(0), shard.now.stamp.history}, dtype};
        team.channel().post(0, {type,
                                near(team.ledger().epoch()),
                                near(2 * tags::kFirstReply - 1 - count),
                                near(0),
                                static_cast<double>(near(2)),
                                {random() % 3, wanted}});
      }
      try {
        EXPECT_TRUE(tensor.equal(values));
      } catch (const c10::DistError& error) {
        EXPECT_TRUE(error.msg().starts_with("lazyshard: rank")) << error.msg();
      }
      sent.arrive_and_wait();
      team.channel().report("the test is over");
    });
  }
}

TEST(Norms, PartsCombineToTheWhole) {
  const at::Tensor whole = at::randn({10}, at::kDouble);
  for (const double order :
       {0.0, 0.5, 1.0, 2.0, 300.0, -1.0, double{INFINITY}, -double{INFINITY}}) {
    for (const int64_t cut : {0, 3, 10}) {
      const auto norm = [&](int64_t begin, int64_t end) {
        return partial_norm(whole.slice(0, begin, end), order).item<double>();
      };
      EXPECT_NEAR(combine_norms(norm(0, cut), norm(cut, 10), order),
                  at::linalg_vector_norm(whole, order).item<double>(), 1e-9);
    }
  }
}

TEST(Meeting, MergesFlagsOfAnyLength) {
  for (const int size : {1, 2, 5}) {
    on_thread_ranks(size, [&](Team& team) {
      for (const size_t count : {size_t{7}, size_t{50000}}) {
        std::vector<bool> flags(count);
        flags[count - 1 - team.rank()] = true;
        const Ballot all =
            meet(team.channel(), team.ledger(), "a test", 0, {team.rank(), 42, flags});
        EXPECT_EQ(std::count(all.flags.end() - size, all.flags.end(), true), size);
        EXPECT_EQ(std::count(all.flags.begin(), all.flags.end(), true), size);
        EXPECT_EQ(all.reach, size - 1);
        EXPECT_EQ(all.trace, 42);
      }
      EXPECT_EQ(
          meet(team.channel(), team.ledger(), "a test", 0, {0, team.rank(), {}}).trace.has_value(),
          size == 1);
    });
  }
}

TEST(Agreement, TakesTheLowestRanksText) {
  on_thread_ranks(4, [](Team& team) {
    EXPECT_EQ(first_text(team.channel(), team.rank() < 2 ? "" : std::string(team.rank(), 'x')),
              "xx");
    EXPECT_EQ(first_text(team.channel(), ""), "");
  });
}

}  // namespace lazyshard

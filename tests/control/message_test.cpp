#include "csrc/control/message.h"

#include <gtest/gtest.h>

#include <random>

namespace lazyshard {

TEST(Message, SurvivesEncoding) {
  const Message message{Message::Type::kNorm, 3, 4, 5, {6, 7, 8}, "text"};
  EXPECT_EQ(decode(encode(message)), message);
  const Message rambling{.type = Message::Type::kAbort, .text = std::string(100000, 'x')};
  EXPECT_EQ(encode(rambling).size(), Message::kMaxBytes);
}

TEST(Message, DamagedBytesNeverDecodeToMoreThanThereIs) {
  std::mt19937 random(0);
  const std::vector<std::byte> good = encode({Message::Type::kRead, 1, 2, 3, {4, 5, 6}, "ab"});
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

}  // namespace lazyshard

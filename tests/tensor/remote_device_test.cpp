#include "csrc/tensor/remote_device.h"

#include <gtest/gtest.h>

#include <random>

namespace lazyshard {

TEST(RemoteDevice, GivesItsParts) {
  const RemoteDevice parsed = RemoteDevice::parse(" Rank: 3 / CUDA:1");
  EXPECT_EQ(parsed, (RemoteDevice{std::nullopt, 3, c10::Device(c10::kCUDA, 1)}));
  EXPECT_EQ(parsed.str(), "rank:3/cuda:1");
  EXPECT_EQ(RemoteDevice::parse("trainer0"), (RemoteDevice{"trainer0", {}, {}}));
}

TEST(RemoteDevice, DamagedTextIsRefusedOrPrintsBackAsItself) {
  std::mt19937 random(0);
  const std::array<std::string, 4> seeds{"rank:1/cuda:0", "trainer0/cpu", "rank:12", "xpu:3"};
  constexpr std::string_view kLikely = ":/ -019";
  int accepted = 0;
  constexpr int kTrials = 1500;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string text = seeds[random() % seeds.size()];
    for (auto edits = random() % 4; edits > 0; --edits) {
      const char letter =
          random() % 2 == 0 ? kLikely[random() % kLikely.size()] : static_cast<char>(random());
      text.replace(random() % (text.size() + 1), random() % 3, random() % 3, letter);
    }
    try {
      const RemoteDevice parsed = RemoteDevice::parse(text);
      ASSERT_EQ(RemoteDevice::parse(parsed.str()), parsed) << text;
      ++accepted;
    } catch (const c10::ValueError& error) {
      ASSERT_NE(error.msg().find("The forms are"), std::string::npos) << text;
    }
  }
  EXPECT_TRUE(kTrials / 4 < accepted && accepted < kTrials * 9 / 10) << accepted;
}

}  // namespace lazyshard

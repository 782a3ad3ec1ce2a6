#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "csrc/device/backend_options.h"

#ifdef USE_C10D_NCCL
#include "csrc/device/cuda/nccl_options.h"
#endif

namespace lazyshard {
namespace {

TEST(Options, ACopyKeepsItsTypeAndLeavesTheOriginalAlone) {
  using GlooOptions = c10d::ProcessGroupGloo::Options;
  const auto original = GlooOptions::create(std::chrono::seconds(7));
  original->threads = 5;
  const auto copy = c10::dynamic_intrusive_pointer_cast<GlooOptions>(
      compat::clone_options<GlooOptions>(*original));
  ASSERT_TRUE(copy && copy != original);
  EXPECT_EQ(copy->threads, 5);
  EXPECT_EQ(copy->timeout, std::chrono::seconds(7));
  EXPECT_FALSE(high_priority_copy(*original));
}

#ifdef USE_C10D_NCCL
TEST(Options, ACopyOfNcclsKeepsTheUsersConfiguration) {
  const auto original = NcclOptions::create();  // It needs no GPU.
  original->config.maxCTAs = 3;
  const auto copy = c10::dynamic_intrusive_pointer_cast<NcclOptions>(high_priority_copy(*original));
  ASSERT_TRUE(copy);
  EXPECT_EQ(copy->config.maxCTAs, 3);
  EXPECT_TRUE(copy->is_high_priority_stream);
  EXPECT_FALSE(original->is_high_priority_stream);
}

TEST(Options, NcclsSplitsShareAnAbortOnlyIfTheyShareResources) {
  const auto options = NcclOptions::create();
  EXPECT_FALSE(shares_abort_with_splits(*options));
  options->config.splitShare = 1;
  EXPECT_TRUE(shares_abort_with_splits(*options));
}
#endif

}  // namespace
}  // namespace lazyshard

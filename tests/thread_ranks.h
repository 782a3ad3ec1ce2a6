#pragma once

#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <thread>

#include "csrc/runtime/team.h"
#include "dispatch/registration.h"

namespace lazyshard {

// Runs `body` on `size` threads, each with a team of its own in one gloo group.
inline void on_thread_ranks(int size, const std::function<void(Team&)>& body) {
  register_kernels();
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      const GroupPtr group = make_gloo_group(store, rank, size);
      const auto team = std::make_shared<Team>(Groups{group}, at::kCPU);
      team->channel().set_timeout(std::chrono::seconds(20));
      try {
        body(*team);
        if (!team->channel().failed()) {
          team->fence("the end of the test", Phase::kScope);
        }
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

}  // namespace lazyshard

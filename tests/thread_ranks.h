#pragma once

#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <thread>

#include "csrc/runtime/runtime.h"
#include "dispatch/registration.h"

namespace lazyshard {

// Runs `body` on `size` threads, each with a context of its own in one gloo group.
inline void on_thread_ranks(int size, const std::function<void(ShardingContext&)>& body) {
  register_kernels();
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      const GroupPtr group = make_gloo_group(store, rank, size);
      const auto context =
          std::make_shared<ShardingContext>(Groups(MeshDimension(group)), at::kCPU);
      Runtime& runtime = context->runtime();
      runtime.channel.set_timeout(std::chrono::seconds(20));
      try {
        body(*context);
        if (!runtime.watchdog.failed()) {
          runtime.fences.fence("the end of the test", Phase::kScope);
        }
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

}  // namespace lazyshard

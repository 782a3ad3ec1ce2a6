#pragma once

#include <c10/util/env.h>
#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <thread>

#include "csrc/compat/c10d.h"
#include "csrc/control/groups.h"
#include "csrc/runtime/runtime.h"
#include "dispatch/registration.h"

namespace lazyshard {

// Runs `body` on `size` threads, each with a context of its own in one gloo group.
inline void on_thread_ranks(int size, const std::function<void(ShardingContext&)>& body) {
  register_kernels();
  if (compat::kFirstCollectivesRace) {  // Real ranks do not share a flight recorder.
    c10::utils::set_env("TORCH_FR_BUFFER_SIZE", "0");
  }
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

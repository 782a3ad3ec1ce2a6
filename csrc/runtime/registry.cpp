#include "csrc/runtime/registry.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <iostream>

#include "csrc/process/exit.h"
#include "csrc/runtime/runtime.h"

namespace lazyshard {
namespace {

struct Registry {
  struct Entry {
    WeakGroup row;
    WeakGroup column;
    std::shared_ptr<ShardingContext> context;

    // A failed context serves nobody, and nor does one that every rank has emptied and abandoned.
    bool is_obsolete() const {
      Runtime& runtime = context->runtime();
      return runtime.watchdog.failed() ||
             (row.expired() && column.expired() && !runtime.is_in_use());
    }
  };

  std::vector<Entry> snapshot() {
    const std::lock_guard lock(mutex);
    return entries;
  }

  std::mutex mutex;
  std::vector<Entry> entries;
  const int depth = fork_depth();
};

// Never destroyed: tensors may outlive static destructors. A forked child starts a new one.
Registry& registry() {
  static std::atomic<Registry*> instance = [] {
    run_at_exit(leave_contexts);
    return new Registry();
  }();
  if (instance.load()->depth != fork_depth()) {
    instance = new Registry();
  }
  return *instance;
}

void shake_hands(Runtime& runtime) {
  constexpr std::string_view kEnd = Fences::kEnd;
  Watchdog& watchdog = runtime.watchdog;
  watchdog.expect_departures();
  const auto serve_on = c10::make_scope_exit([&] {
    if (watchdog.failed() && !watchdog.is_stopped()) {
      try {
        runtime.mesh.reach_barrier(kEnd, runtime.store.epoch());
        watchdog.serve_until_all_leave(runtime.channel);
      } catch (const c10::Error&) {  // Nobody is left to serve.
      }
    }
  });
  if (!watchdog.failed()) {
    const c10::DeviceGuard on_device(runtime.accelerator);  // This may be a new thread.
    runtime.fences.fence(kEnd, Phase::kScope);
    std::ranges::for_each(runtime.transports.all(), &Transport::drain);
    runtime.mesh.note_handshake();
  }
}

// Serves the other ranks until they have all come here too, or, if this rank is `failing`, tells
// them so. Prints an error that it meets, and returns false if that is a broken rule which the
// program has not been told of.
bool leave(Runtime& runtime, bool failing) {
  const auto close = c10::make_scope_exit([&] { runtime.mesh.close(); });
  // After Ctrl-C an error status says nothing against another rank's saving the weights.
  if (failing && runtime.watchdog.fault() != Fault::kInterrupt) {
    runtime.watchdog.report(
        c10::str("rank ", runtime.channel.global_rank(),
                 " is exiting with an error. Look for that rank's own message."));
    return true;
  }
  try {
    if (runtime.mesh.size() > 1 && runtime.is_in_use()) {
      const std::string untold = runtime.mesh.order().untold();
      shake_hands(runtime);
      TORCH_CHECK_WITH(DistError, untold.empty(), untold);
    }
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
    return !runtime.mesh.order().is_rule_broken();
  }
  return true;
}

}  // namespace

std::shared_ptr<ShardingContext> context_for(const Groups& groups, c10::Device device) {
  Registry& all = registry();
  const WeakGroup row(groups.shard_dim.group);
  const WeakGroup column(groups.replicate_dim.group);
  {
    const auto kept = all.snapshot();  // A context can take long to close, so not under the lock.
    const std::lock_guard lock(all.mutex);
    std::erase_if(all.entries, std::mem_fn(&Registry::Entry::is_obsolete));
    for (const auto& entry : all.entries) {
      if (entry.row == row && entry.column == column) {
        return entry.context;
      }
    }
  }
  auto context = std::make_shared<ShardingContext>(groups, device);
  const std::lock_guard lock(all.mutex);
  all.entries.push_back({row, column, context});
  return context;
}

std::vector<std::shared_ptr<ShardingContext>> working_contexts(Fault tolerated) {
  std::vector<std::shared_ptr<ShardingContext>> contexts;
  for (const auto& entry : registry().snapshot()) {
    if (entry.context->runtime().watchdog.fault() <= tolerated) {
      contexts.push_back(entry.context);
    }
  }
  return contexts;
}

void check_for_broken_rules() {
  for (const auto& entry : registry().snapshot()) {
    Runtime& runtime = entry.context->runtime();
    if (is_broken_rule(runtime.watchdog.fault()) && !runtime.mesh.order().is_told()) {
      runtime.watchdog.check();
    }
  }
}

bool leave_contexts(bool failing) {
  bool clean = true;
  for (const auto& entry : registry().snapshot()) {
    clean = leave(entry.context->runtime(), failing) && clean;
  }
  return clean;
}

}  // namespace lazyshard

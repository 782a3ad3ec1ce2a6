#include "csrc/runtime/teams.h"

#include <unistd.h>

#include <cstdlib>

namespace lazyshard {
namespace {

struct Registry {
  struct Entry {
    WeakGroup within;
    WeakGroup across;
    std::shared_ptr<Team> team;
  };
  std::mutex mutex;
  std::vector<Entry> entries;
  const pid_t process = getpid();
};

// exit() has already destroyed this thread's thread-locals, and CUDA's current stream is one.
void leave_at_exit(int status, void* /*unused*/) {
  bool clean = true;
  try {
    std::thread([&] { clean = leave_teams(status != 0); }).join();
  } catch (
      const std::system_error&) {  // No thread is to be had. The peers will find this rank gone.
  }
  if (!clean) {
    std::exit(EXIT_FAILURE);  // glibc runs the remaining handlers, with the new status.
  }
}

// Never destroyed: tensors may outlive static destructors. A forked child starts a new one.
Registry& registry() {
  static std::atomic<Registry*> instance = [] {
    // Unlike atexit, on_exit learns the status. A rank that fails must not wait for the others.
    on_exit(leave_at_exit, nullptr);
    return new Registry();
  }();
  if (instance.load()->process != getpid()) {
    instance = new Registry();
  }
  return *instance;
}

}  // namespace

std::shared_ptr<Team> team_for(const Groups& groups, c10::Device device) {
  Registry& all = registry();
  {
    const std::lock_guard lock(all.mutex);
    // A failed team serves nobody, and nor does one that every rank has emptied and abandoned.
    std::erase_if(all.entries, [](const Registry::Entry& entry) {
      return entry.team->channel().failed() ||
             (entry.within.expired() && entry.across.expired() && !entry.team->is_in_use());
    });
    for (const auto& entry : all.entries) {
      if (entry.within._unsafe_get_target() == groups.within.get() &&
          entry.across._unsafe_get_target() == groups.across.get()) {
        return entry.team;
      }
    }
  }
  auto team = std::make_shared<Team>(groups, device);
  const std::lock_guard lock(all.mutex);
  all.entries.push_back({WeakGroup(groups.within), WeakGroup(groups.across), team});
  return team;
}

std::vector<std::shared_ptr<Team>> working_teams(bool meeting) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  std::vector<std::shared_ptr<Team>> teams;
  for (const auto& entry : all.entries) {
    if (!entry.team->channel().failed()) {
      teams.push_back(entry.team);
    } else if (meeting && is_broken_rule(entry.team->channel().fault()) &&
               !entry.team->mesh().order().is_told()) {
      entry.team->channel().check();
    }
  }
  return teams;
}

bool leave_teams(bool failing) {
  Registry& all = registry();
  std::vector<Registry::Entry> entries;
  {
    const std::lock_guard lock(all.mutex);
    entries = all.entries;
  }
  bool clean = true;
  for (const auto& entry : entries) {
    clean = entry.team->leave(failing) && clean;
  }
  return clean;
}

}  // namespace lazyshard

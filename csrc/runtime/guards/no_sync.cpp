#include "csrc/runtime/guards/no_sync.h"

#include <mutex>

namespace lazyshard {
namespace {

struct EnteredNoSyncs {
  std::mutex mutex;
  std::vector<const NoSync*> guards;
};

EnteredNoSyncs& entered_no_syncs() {
  static auto* all = new EnteredNoSyncs();
  return *all;
}

}  // namespace

void NoSync::enter() {
  const std::lock_guard lock(entered_no_syncs().mutex);
  entered_no_syncs().guards.push_back(this);
}

void NoSync::leave(bool /*completed*/) {
  const std::lock_guard lock(entered_no_syncs().mutex);
  std::erase(entered_no_syncs().guards, this);
}

std::vector<at::Tensor> NoSync::all_parameters() {
  const std::lock_guard lock(entered_no_syncs().mutex);
  std::vector<at::Tensor> all;
  for (const NoSync* guard : entered_no_syncs().guards) {
    all.insert(all.end(), guard->parameters_.begin(), guard->parameters_.end());
  }
  return all;
}

}  // namespace lazyshard

#include "csrc/runtime/runtime.h"
#include <c10/util/ScopeExit.h>

namespace lazyshard {

Runtime::Runtime(const Groups& groups, c10::Device device) : mesh(groups, device, store) {
  mesh.start();
}

void Runtime::check_process() const {
  TORCH_CHECK(!is_forked(), "lazyshard: a process forked from rank ", channel.global_rank(),
              " used a sharded tensor. Give it a plain copy, from lazyshard.full_tensor(t).");
}

std::unique_lock<ContextLock> Runtime::lock_to_write() {
  check_process();
  TORCH_CHECK(!is_in_signal_handler(), "lazyshard: a signal handler on rank ",
              channel.global_rank(),
              " ran while that rank waited for the others, so it may only read sharded tensors. "
              "Let it set a flag, and act on that between steps.");
  return std::unique_lock(lock);
}

std::unique_lock<ContextLock> Runtime::lock_to_read() {
  check_process();
  lock.lock_to_read();
  fences.await_end_of_others_scope();
  return {lock, std::adopt_lock};
}

// A replay repeats the device's work alone: no gather, version or fence. It would read whatever has
// come to lie at the recorded addresses, and write behind the other ranks' backs.
void Runtime::refuse_capture(c10::Device device, std::string_view doing,
                             std::string_view what) const {
  TORCH_CHECK(!is_capturing(device), "lazyshard: rank ", channel.global_rank(),
              " is capturing a graph on ", device, " while it ", doing, " ", what,
              ", which a replay could not repeat. Do that outside the capture, or capture a plain "
              "copy from lazyshard.full_tensor.");
}

// The more memory a wrong guess would cost, the longer a rank waits for one that says nothing.
bool Runtime::agree_on_write(uint64_t subject, bool is_patient) {
  constexpr int64_t kBytesPerMillisecond = 16 << 10;
  int64_t bytes = 0;
  for (const auto& model : models) {
    for (const auto& unit : model->units) {
      bytes += unit->layout.bytes;
    }
  }
  const std::chrono::milliseconds patience(
      std::min<int64_t>(500 + bytes / kBytesPerMillisecond, 60'000));
  mesh.offers().set_at_write(true);
  const auto done = c10::make_scope_exit([&] { mesh.offers().set_at_write(false); });
  return mesh.size() == 1 ||
         mesh.write_offers().agree(subject, is_patient ? std::nullopt : std::optional(patience));
}

bool Runtime::joins_backward() {
  refuse_capture(accelerator, "is at", kBackward);
  mesh.offers().set_at_write(true);
  const auto done = c10::make_scope_exit([&] { mesh.offers().set_at_write(false); });
  return mesh.write_offers().joins_backward();
}

void Runtime::end_write(StoredShards shards) {
  const std::lock_guard held(lock);
  store.end_write(shards);
  server.catch_up();
}

}  // namespace lazyshard

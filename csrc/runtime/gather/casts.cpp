#include "csrc/runtime/gather/casts.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/runtime.h"

namespace lazyshard {

void Casts::add(const c10::intrusive_ptr<CastStorage>& cast) {
  WeakCasts& casts = by_source_[cast->source().shard().id()];
  std::erase_if(casts, [](const auto& other) { return other.expired(); });
  casts.emplace_back(cast);
}

void Casts::make_plain(CastStorage& cast) {
  if (cast.is_plain()) {
    return;
  }
  const NoDispatchGuard hidden;
  Shard& shard = cast.source().shard();
  runtime_.refuse_capture(shard.device, "copies a cast of", shard.name);
  const at::Tensor values = allocate_bytes(static_cast<int64_t>(cast.nbytes()), cast.device());
  runtime_.pins.pin(cast, shard, cast.dtype, /*writable=*/false);
  copy_bytes(span_of(values).data, {static_cast<std::byte*>(cast.mutable_data()), values.numel()},
             cast.device());
  Pins::unpin(cast, shard);
  cast.become_plain(values);
}

void Casts::make_plain(const WeakCasts& casts) {
  for (const auto& weak : casts) {
    if (const auto cast = weak.lock()) {
      make_plain(*cast);
    }
  }
}

void Casts::make_plain(const Shard& source) {
  if (const auto entry = by_source_.extract(source.id())) {
    make_plain(entry.mapped());
  }
}

void Casts::make_all_plain() {
  for (const auto& [id, casts] : std::exchange(by_source_, {})) {
    make_plain(casts);
  }
}

}  // namespace lazyshard

#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace lazyshard {

// Hides the engine's own tensor work (copies, record_stream, frees) from dispatch modes, autograd,
// autocast and transforms: ops go straight to their device's kernel.
class NoDispatchGuard {
 public:
  NoDispatchGuard() : guard_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), kHidden) {}

 private:
  static constexpr c10::DispatchKeySet kHidden =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) -
      c10::DispatchKeySet(
          {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});

  c10::impl::ForceDispatchKeyGuard guard_;
};

}  // namespace lazyshard

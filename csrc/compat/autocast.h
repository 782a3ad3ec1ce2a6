#pragma once

#include <c10/macros/Export.h>

// From <ATen/autocast_mode.h>, which includes every op.
namespace at::autocast {
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
}  // namespace at::autocast

namespace lazyshard::compat {

// Autocast turns itself off around its own casts, so only its nesting count tells.
inline bool is_inside_autocast() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting() > 0;
}

}  // namespace lazyshard::compat

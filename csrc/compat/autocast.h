#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

// From <ATen/autocast_mode.h>, which includes every op.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(c10::DeviceType device_type);
TORCH_API void set_autocast_enabled(c10::DeviceType device_type, bool enabled);
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
TORCH_API void set_autocast_dtype(c10::DeviceType device_type, c10::ScalarType dtype);
TORCH_API void clear_cache();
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

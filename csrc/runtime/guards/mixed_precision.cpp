#include "csrc/runtime/guards/mixed_precision.h"

#include "csrc/compat/autocast.h"
#include "csrc/runtime/reduce/forward_casts.h"

namespace lazyshard {

MixedPrecision::MixedPrecision(const std::vector<at::Tensor>& parameters) {
  const auto found = std::ranges::find_if(parameters, [](const at::Tensor& parameter) {
    return param_dtype_of(parameter).has_value();
  });
  if (found != parameters.end()) {
    device_ = found->device().type();
    dtype_ = param_dtype_of(*found);
    TORCH_CHECK_VALUE(dtype_ == at::kHalf || dtype_ == at::kBFloat16,
                      "lazyshard: MixedPrecisionGuard needs a param_dtype of float16 or bfloat16. "
                      "For another, pass each parameter through cast_for_forward.");
  }
}

void MixedPrecision::swap_settings() {
  const c10::ScalarType dtype = at::autocast::get_autocast_dtype(device_);
  const bool enabled = at::autocast::is_autocast_enabled(device_);
  at::autocast::set_autocast_dtype(device_, std::exchange(dtype_, dtype).value_or(dtype));
  at::autocast::set_autocast_enabled(device_, std::exchange(enabled_, enabled));
}

void MixedPrecision::enter() {
  if (dtype_) {
    swap_settings();
    at::autocast::increment_nesting();
  }
}

void MixedPrecision::leave(bool /*completed*/) {
  if (dtype_) {
    swap_settings();
    if (at::autocast::decrement_nesting() == 0) {
      at::autocast::clear_cache();
    }
  }
}

}  // namespace lazyshard

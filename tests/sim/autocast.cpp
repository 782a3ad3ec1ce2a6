// Autocast for the ops that CUDA casts, by one boxed kernel. torch's macros for this would take
// longer to compile than the rest of the device.

#include <torch/library.h>

#include <set>
#include <string_view>

#include "fallback.h"
#include "timeline.h"

// From ATen/autocast_mode.h, which includes every operator.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace sim {
namespace {

enum class Precision : uint8_t { kLow, kWidest, kFloat };

Precision precision_of(std::string_view name) {
  // clang-format off
  static const std::set<std::string_view> low{
      "_convolution", "_scaled_dot_product_flash_attention", "_thnn_fused_gru_cell",
      "_thnn_fused_lstm_cell", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul",
      "einsum", "gru_cell", "linalg_multi_dot", "linalg_vecdot", "linear", "lstm_cell", "matmul",
      "mm", "mv", "prelu", "rnn_relu_cell", "rnn_tanh_cell", "scaled_dot_product_attention"};
  static const std::set<std::string_view> widest{
      "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put",
      "scatter_add", "tensordot", "vdot"};
  // clang-format on
  name.remove_prefix(std::string_view("aten::").size());
  if (low.contains(name) || name.starts_with("conv")) {
    return Precision::kLow;
  }
  return widest.contains(name) ? Precision::kWidest : Precision::kFloat;
}

bool is_float_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         value.toTensor().device().type() == kSim && value.toTensor().scalar_type() == at::kFloat;
}

void cast_and_run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto first = stack->end() - std::ssize(op.schema().arguments());
  const Precision precision = precision_of(op.schema().name());
  const bool low =
      precision == Precision::kLow ||
      (precision == Precision::kWidest && std::none_of(first, stack->end(), is_float_tensor));
  const c10::ScalarType dtype = low ? at::autocast::get_autocast_dtype(kSim) : at::kFloat;
  for (auto argument = first; argument != stack->end(); ++argument) {
    *argument = map_tensors(*argument, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, kSim);
    });
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") &&
        op->hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<cast_and_run>());
    }
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace sim

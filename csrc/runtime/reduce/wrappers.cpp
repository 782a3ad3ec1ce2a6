#include "csrc/runtime/reduce/wrappers.h"

#include <unordered_map>

#include "csrc/runtime/reduce/grad_hook.h"
#include "csrc/runtime/reduce/parameters.h"

namespace lazyshard {
namespace {

using Partners = std::unordered_map<const c10::TensorImpl*, at::Tensor>;

thread_local Partners wrapper_by_carrier;
thread_local Partners carrier_by_wrapper;

const at::Tensor& partner_in(const Partners& partners, const at::Tensor& tensor) {
  const auto found = partners.find(tensor.unsafeGetTensorImpl());
  return found != partners.end() ? found->second : tensor;
}

}  // namespace

void set_wrappers(c10::ArrayRef<at::Tensor> wrappers, c10::ArrayRef<at::Tensor> carriers) {
  wrapper_by_carrier.clear();
  carrier_by_wrapper.clear();
  for (size_t index = 0; index < wrappers.size(); ++index) {
    const at::Tensor& wrapper = wrappers[index];
    const at::Tensor& carrier = carriers.at(index);
    wrapper_by_carrier.emplace(carrier.unsafeGetTensorImpl(), wrapper);
    carrier_by_wrapper.emplace(wrapper.unsafeGetTensorImpl(), carrier);
    if (!has_accumulation_hook(wrapper)) {
      compat::post_accumulate_hook(wrapper) = std::make_unique<StrayBackwardCheck>(carrier);
    }
  }
}

const at::Tensor& autograd_leaf_of(const at::Tensor& carrier) {
  return partner_in(wrapper_by_carrier, carrier);
}

const at::Tensor& carrier_of(const at::Tensor& wrapper) {
  return partner_in(carrier_by_wrapper, wrapper);
}

}  // namespace lazyshard

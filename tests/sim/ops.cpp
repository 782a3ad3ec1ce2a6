// The ops that cannot simply run on twins, and the registration of those that can.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "counts.h"
#include "csrc/device/no_dispatch_guard.h"
#include "fallback.h"
#include "memory.h"
#include "pinned.h"

namespace sim {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

void check_options(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!device || device->index() <= 0, "sim: each process has one device");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
             std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  check_options(device, pinned);
  return at::detail::empty_generic(size, &device_allocator(), kSimKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                     std::optional<c10::Device> device, std::optional<bool> pinned) {
  check_options(device, pinned);
  return at::detail::empty_strided_generic(size, stride, &device_allocator(), kSimKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor zeros(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout> layout, std::optional<c10::Device> device,
             std::optional<bool> pinned) {
  return at::zeros(size, dtype, layout, device, pinned);
}

// The CPU's kernels for views never look at the data, so they serve any device.
void change_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Gives `self` a shape, and grows its storage to fit. No strides means contiguous.
void reshape(const Tensor& self, c10::IntArrayRef size, c10::IntArrayRef stride) {
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  stride.empty() ? impl.set_sizes_contiguous(size) : impl.set_sizes_and_strides(size, stride);
  if (self.numel() > 0) {
    grow_storage(self.storage(), at::detail::computeStorageNbytes(
                                     size, self.strides(), self.itemsize(), self.storage_offset()));
  }
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size,
                     std::optional<c10::MemoryFormat> format) {
  if (self.sizes() != size) {
    reshape(self, size, {});
  }
  if (format) {
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on ",
              self.device(), " to a storage on ", storage.device());
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape(self, size, stride);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return self.set_(c10::Storage(c10::Storage::use_byte_size_t(), 0, &device_allocator(), true));
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.numel() == 0 || self.is_same(source)) {
    return self;
  }
  const lazyshard::NoDispatchGuard hidden;
  if (self.dtype() != source.dtype() || !self.is_contiguous() || !source.is_contiguous()) {
    before_kernel("aten::copy_");
  } else {  // A copy engine does it.
    ++counts().launches;
  }
  const Launch launch("aten::copy_", current_stream());
  const auto on_host = [&](const Tensor& tensor, bool written) {
    if (tensor.is_cpu()) {
      return tensor;
    }
    touch(launch, {Footprint(tensor), written});
    return twin_of(tensor);
  };
  self.mutable_data_ptr();
  const Tensor from = on_host(source, false);
  const Tensor to = on_host(self, true);
  const auto move_bytes = [&] { to.copy_(from); };

  const Tensor& host = self.is_cpu() ? self : source;
  counts().bytes_through_host += host.is_cpu() ? static_cast<int64_t>(host.nbytes()) : 0;
  const bool pinned = host.is_cpu() && is_pinned(host.const_data_ptr());
  if (pinned) {
    copy_with_pinned(launch, {Footprint(host), self.is_cpu()}, move_bytes);
  } else {
    move_bytes();
  }
  // CUDA stages a pageable source and returns, but waits to fill a pageable destination.
  if (host.is_cpu() && (!non_blocking || (self.is_cpu() && !pinned))) {
    synchronize(launch.clock);
  }
  return self;
}

// CUDA has one kernel for this.
void split_with_sizes_copy(const Tensor& self, c10::IntArrayRef sizes, int64_t dim,
                           at::TensorList outputs) {
  const lazyshard::NoDispatchGuard hidden;
  before_kernel("aten::split_with_sizes_copy");
  const Launch launch("aten::split_with_sizes_copy", current_stream());
  touch(launch, {Footprint(self), false});
  const std::vector<Tensor> parts = twin_of(self).split_with_sizes(sizes, dim);
  for (size_t index = 0; index < outputs.size(); ++index) {
    touch(launch, {Footprint(outputs[index]), true});
    twin_of(outputs[index]).copy_(parts.at(index));
  }
}

void record_stream(Tensor& self, c10::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

// The CPU's kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  const Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

// CUDA's takes integers, and transformers assumes that of every accelerator.
Tensor histc(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  const Tensor values = self.is_floating_point() ? self : self.to(at::kDouble);
  Tensor counts = values.new_empty({bins});
  return at::histc_out(counts, values, bins, min, max).to(self.scalar_type());
}

// Like CUDA, and unlike the CPU, the device has a kernel for RMSNorm. So it needs this one too.
std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& input,
                                             c10::IntArrayRef shape, const Tensor& rstd,
                                             const OptionalTensor& weight,
                                             std::array<bool, 2> wanted) {
  const std::array<int64_t, 2> rows{-1, c10::multiply_integers(shape)};
  const Tensor scale = rstd.reshape({-1, 1});
  const Tensor unit = input.reshape(rows).mul(scale);
  const Tensor upstream = grad.reshape(rows).to(unit.dtype());
  const Tensor weighted = weight && weight->defined() ? upstream.mul(weight->flatten()) : upstream;
  const Tensor of_input = weighted.sub(unit.mul(weighted.mul(unit).mean(1, true))).mul(scale);
  return {wanted[0] ? of_input.view(input.sizes()).to(input.dtype()) : Tensor(),
          wanted[1] ? upstream.mul(unit).sum(0).view(shape).to(input.dtype()) : Tensor()};
}

// torch lets `.data =` and Module.to move a tensor between the CPU and CUDA, whatever its other
// dispatch keys, but has left PrivateUse1 off that list.
bool can_take_data_of(const Tensor& self, const Tensor& other) {
  const auto dense = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_meta();
  };
  return dense(self) && dense(other);
}

// RNNs expect fused cells of an accelerator. The CPU has none, so autograd sees their parts.
std::vector<Tensor> split_gates(const Tensor& gates, const OptionalTensor& bias, int64_t count) {
  return (bias && bias->defined() ? gates.add(*bias) : gates).chunk(count, 1);
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> x = split_gates(input, input_bias, 4);
  const std::vector<Tensor> h = split_gates(hidden, hidden_bias, 4);
  const auto gate = [&](int index) { return x[index].add(h[index]); };
  const Tensor next = gate(1).sigmoid().mul(cell).add(gate(0).sigmoid().mul(gate(2).tanh()));
  return {gate(3).sigmoid().mul(next.tanh()), next, input.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> x = split_gates(input, input_bias, 3);
  const std::vector<Tensor> h = split_gates(hidden, hidden_bias, 3);
  const Tensor fresh = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {state.sub(fresh).mul(x[1].add(h[1]).sigmoid()).add(fresh), input.new_empty({0})};
}

void register_composites(torch::Library& library) {
  library.impl("_has_compatible_shallow_copy_type", &can_take_data_of);
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void register_boxed(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_efficientzerotensor", &zeros);
  library.impl("resize_", &resize);
  library.impl("set_", &set_empty);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("copy_", &copy);
  library.impl("record_stream", &record_stream);
  library.impl("native_dropout", &dropout);
  library.impl("histc", &histc);
  library.impl("_fused_rms_norm_backward", &rms_norm_backward);
  register_composites(library);
  register_boxed<change_metadata>(
      library, {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                "set_.source_Storage", "set_.source_Tensor", "is_set_to"});
  register_boxed<run_kernel>(
      library, {"convolution", "_convolution", "convolution_backward", "_fused_rms_norm"});
  library.impl("split_with_sizes_copy.out", &split_with_sizes_copy);

  // By name, since a fallback would lose to the decompositions that some of these ops also have.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") &&
        op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      register_boxed<run_kernel>(library, {c10::toString(name).c_str()});
    }
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { register_composites(library); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

}  // namespace sim

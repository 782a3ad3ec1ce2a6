#include "fallback.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "csrc/device/no_dispatch_guard.h"
#include "device.h"
#include "memory.h"

namespace sim {
namespace {

// It is resizable, for out= arguments. Growing moves it to the heap.
c10::Storage twin_storage(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(twin_of(storage.data()), c10::kCPU), c10::GetDefaultCPUAllocator(), true};
}

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key,
                       int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), offset);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

bool is_index_list(const c10::Argument& argument) {
  return argument.name() == "indices" && argument.type()->kind() == c10::TypeKind::ListType;
}

bool is_written(const c10::OperatorHandle& op, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) {
    return argument.alias_info()->isWrite();
  }
  // Its schema does not admit to this.
  return op.schema().name() == "aten::native_batch_norm" && argument.name().starts_with("running_");
}

bool is_generator(const c10::Argument& argument) { return argument.name() == "generator"; }

class Kernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op)
      : op_(op), launch_(op.schema().name().c_str(), current_stream()) {}

  void run(torch::jit::Stack& stack) {
    const std::vector<c10::Argument>& arguments = op_.schema().arguments();
    const size_t first = stack.size() - arguments.size();
    for (size_t index = 0; index < arguments.size(); ++index) {
      stack[first + index] = to_host(stack[first + index], arguments[index]);
    }
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    for (const Operand& operand : operands_) {
      if (operand.written) {
        follow_resize(operand);
      }
    }
    for (size_t index = first; index < stack.size(); ++index) {
      stack[index] = map_tensors(stack[index], [&](const at::Tensor& t) { return to_device(t); });
    }
    if (host_needs_result()) {
      synchronize(launch_.clock);
    }
  }

 private:
  struct Operand {
    at::Tensor device;
    at::Tensor twin;
    bool written;
  };

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) {
      return c10::Device(c10::kCPU);
    }
    if (is_generator(argument)) {
      return cpu_generator_behind(value.toOptional<at::Generator>());
    }
    return map_tensors(value, [&](const at::Tensor& tensor) { return twin_for(tensor, argument); });
  }

  at::Tensor twin_for(const at::Tensor& tensor, const c10::Argument& argument) {
    const bool written = is_written(op_, argument);
    if (tensor.device().type() != kSim) {
      TORCH_CHECK(tensor.is_cpu() && !written && (tensor.dim() == 0 || is_index_list(argument)),
                  "Expected all tensors to be on the same device, but '", argument.name(), "' of ",
                  launch_.name, " is on ", tensor.device(), " and others are on ", the_device());
      return tensor;
    }
    masked_ |= is_index_list(argument) && tensor.element_size() == 1;
    if (written) {
      tensor.mutable_data_ptr();  // A real kernel asks for it, which copy-on-write depends on.
    }
    touch(launch_, {Footprint(tensor), written});

    // CPU kernels look at which operands are the same, and which share a storage.
    c10::Storage storage;
    for (Operand& operand : operands_) {
      if (operand.device.is_same(tensor)) {
        operand.written |= written;
        return operand.twin;
      }
      if (operand.device.storage().is_alias_of(tensor.storage()) &&
          operand.twin.storage().data() == twin_of(tensor.storage().data())) {
        storage = operand.twin.storage();
      }
    }
    at::Tensor twin = tensor_like(tensor, storage ? storage : twin_storage(tensor.storage()),
                                  c10::DispatchKey::CPU, tensor.storage_offset());
    operands_.push_back({tensor, twin, written});
    return twin;
  }

  void follow_resize(const Operand& operand) {
    const auto& [device, twin, written] = operand;
    const bool moved = twin.storage().data() != twin_of(device.storage().data());
    if (!moved && twin.sizes() == device.sizes() && twin.strides() == device.strides()) {
      return;
    }
    grow_storage(device.storage(), twin.storage().nbytes());
    device.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                        twin.storage_offset());
    fill(device, twin);
  }

  at::Tensor to_device(const at::Tensor& result) {
    for (const Operand& operand : operands_) {
      if (operand.twin.is_same(result)) {
        return operand.device;
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_nested(),
                                "sim: ", launch_.name, " returns a tensor that is not dense");
    c10::Storage storage(c10::Storage::use_byte_size_t(), Footprint(result).extent(),
                         &device_allocator(), true);
    at::Tensor tensor = tensor_like(result, std::move(storage), c10::DispatchKey::PrivateUse1, 0);
    fill(tensor, result);
    return tensor;
  }

  // The two have the same strides.
  void fill(const at::Tensor& device, const at::Tensor& host) {
    // A real kernel is launched once it has its outputs, whose memory another thread may have
    // freed just now, behind a wait.
    launch_ = Launch(launch_.name, launch_.moment.stream);
    const Footprint bytes(device);
    touch(launch_, {bytes, true});
    if (!bytes.empty()) {
      std::memmove(twin_of(bytes.begin()), host.const_data_ptr(), bytes.extent());
    }
  }

  // Indexing is tagged as having a shape that depends on data, but only with a mask does it.
  bool host_needs_result() const {
    return op_.schema().name() == "aten::index" ? masked_
                                                : op_.hasTag(at::Tag::dynamic_output_shape) ||
                                                      op_.hasTag(at::Tag::data_dependent_output);
  }

  const c10::OperatorHandle& op_;
  Launch launch_;
  std::vector<Operand> operands_;
  bool masked_ = false;
};

}  // namespace

at::Tensor twin_of(const at::Tensor& tensor) {
  return tensor_like(tensor, twin_storage(tensor.storage()), c10::DispatchKey::CPU,
                     tensor.storage_offset());
}

void grow_storage(const c10::Storage& storage, size_t size) {
  if (size > storage.nbytes()) {
    resize_storage(storage, size);
  }
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> convert) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? convert(value.toTensor()) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, convert));
  }
  return list;
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const lazyshard::NoDispatchGuard hidden;
  before_kernel(op.schema().name().c_str());
  Kernel(op).run(*stack);
}

}  // namespace sim

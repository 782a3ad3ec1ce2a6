#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace sim {

// A CPU tensor over the bytes of a device tensor. It checks nothing and keeps nothing alive.
at::Tensor twin_of(const at::Tensor& tensor);

// Makes the storage of a device tensor at least `size` bytes long.
void grow_storage(const c10::Storage& storage, size_t size);

// Applies `convert` to each tensor in `value`.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> convert);

// Runs an op as a kernel on the current stream, by giving the twins of its operands to the CPU's.
void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace sim

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// See Note [The program's own collectives].

namespace lazyshard {

// It ranks below modes and tracers, and every call passes it.
constexpr c10::DispatchKey kCountingKey = c10::DispatchKey::BackendSelect;

// If `op` is one of c10d's collectives, a kernel for that key which runs it and counts it.
std::optional<c10::KernelFunction> counting_kernel(const c10::OperatorHandle& op);

}  // namespace lazyshard

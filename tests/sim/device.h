#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace sim {

// The CPU generator that does the drawing for one of the device's, or for its default one.
at::Generator cpu_generator_behind(const std::optional<at::Generator>& generator);

}  // namespace sim

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lazyshard {

struct Weight {
  std::string name;
  int64_t bytes;
};

// Cuts parameters, in registration order, into units, and returns the index at which each ends.
// A unit is a repeated block of the module tree ("layers.3") or else one module. Small neighbours
// are merged. No unit of several parameters exceeds half of `window_bytes`, so that the next can be
// prefetched beside it.
std::vector<size_t> partition(std::span<const Weight> weights, std::optional<int64_t> window_bytes);

// The module that a unit's parameters share, such as "layers.3", or else its first and last.
std::string name_of_unit(std::span<const Weight> weights);

}  // namespace lazyshard

#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <optional>

namespace lazyshard::compat {

// Whether a graph is being captured on `stream`. Nothing if torch cannot say: 2.11 never can, and
// 2.12 throws for a device that has no such query.
template <typename Stream>
std::optional<bool> is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    static std::atomic<bool> answers = true;
    try {
      return answers ? std::optional(stream.is_capturing()) : std::nullopt;
    } catch (const c10::Error&) {
      answers = false;
    }
  }
  return std::nullopt;
}

}  // namespace lazyshard::compat

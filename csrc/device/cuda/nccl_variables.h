#pragma once

#include <c10/util/env.h>

namespace lazyshard {

// NCCL takes this variable over a communicator's own `splitShare`. Empty if it is not set.
inline std::optional<bool> split_share_variable() {
  const std::string text = c10::utils::get_env("NCCL_COMM_SPLIT_SHARE_RESOURCES").value_or("");
  return text.empty() ? std::nullopt : std::optional(text != "0");
}

}  // namespace lazyshard

#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>
#include <string_view>

namespace lazyshard {

// A device on a rank, on a named worker, or here. Any part may be missing, but not all.
struct RemoteDevice {
  // Takes "rank:1/cuda:0", "trainer0/cpu", "rank:1", "trainer0" or "cuda:0". Spaces around the
  // parts and the letter case of "rank" and of the device type do not matter. Throws a ValueError.
  static RemoteDevice parse(std::string_view text);

  // The form that parse() reads back.
  std::string str() const;
  bool operator==(const RemoteDevice&) const = default;

  std::optional<std::string> worker_name;
  std::optional<int64_t> rank;
  std::optional<c10::Device> device;
};

}  // namespace lazyshard

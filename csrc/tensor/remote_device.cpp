#include "csrc/tensor/remote_device.h"

#include <algorithm>
#include <charconv>

namespace lazyshard {
namespace {

constexpr std::string_view kSpaces = " \t\r\n\f\v";

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpaces)));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// "kind" or "kind:number", with the kind in lower case.
struct Label {
  std::string kind;
  bool has_colon = false;
  std::optional<int32_t> number;

  explicit Label(std::string_view text) {
    const size_t colon = text.find(':');
    for (const char letter : trimmed(text.substr(0, colon))) {
      kind += 'A' <= letter && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    }
    has_colon = colon != std::string_view::npos;
    const std::string_view digits = has_colon ? trimmed(text.substr(colon + 1)) : "";
    int32_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error == std::errc() && end == digits.end() && !digits.starts_with('-')) {
      number = value;
    }
  }
};

std::optional<c10::Device> device_of(const Label& label) {
  // c10 would wrap a larger index round, and warns of the type "mkldnn".
  const bool fits = label.number.value_or(0) <= std::numeric_limits<c10::DeviceIndex>::max();
  if (label.has_colon != label.number.has_value() || !fits || label.kind == "mkldnn" ||
      (label.kind == "cpu" && label.number > 0)) {
    return std::nullopt;
  }
  try {
    return c10::Device(c10::Device(label.kind).type(),
                       static_cast<c10::DeviceIndex>(label.number.value_or(-1)));
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

bool is_worker_name(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char letter) {
    return letter > ' ' && letter != ':' && letter != 0x7F;
  });
}

}  // namespace

RemoteDevice RemoteDevice::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const bool has_slash = slash != std::string_view::npos;
  const std::string_view owner = trimmed(text.substr(0, slash));
  const Label label(owner);
  RemoteDevice result;
  result.device = device_of(has_slash ? Label(text.substr(slash + 1)) : label);
  if (result.device && !has_slash) {
    return result;
  }
  if (label.kind == "rank") {
    result.rank = label.number;
  } else if (is_worker_name(owner)) {
    result.worker_name = owner;
  }
  TORCH_CHECK_VALUE((result.rank || result.worker_name) && result.device.has_value() == has_slash,
                    "lazyshard: '", text,
                    "' is not a remote device. The forms are 'rank:1/cuda:0', 'trainer0/cpu', "
                    "'rank:1', 'trainer0' and 'cuda:0'.");
  return result;
}

std::string RemoteDevice::str() const {
  const std::string owner = rank ? c10::str("rank:", *rank) : worker_name.value_or("");
  return c10::str(owner, device && !owner.empty() ? "/" : "", device ? device->str() : "");
}

}  // namespace lazyshard

#include "csrc/store/read_request.h"

#include <bit>

namespace lazyshard {
namespace {

constexpr size_t kLeadingWords = 3;
constexpr size_t kItemWords = 4;
static_assert(kLeadingWords + ReadRequest::kMaxItems * kItemWords <= Message::kMaxWords);

}  // namespace

Message ReadRequest::to_message() const {
  Message message{norm_order ? Message::Type::kNorm : Message::Type::kRead, epoch, tag, writes};
  message.words = {std::bit_cast<int64_t>(norm_order.value_or(0)), barriers,
                   static_cast<int64_t>(device_hash)};
  for (const auto& [id, version, dtype] : items) {
    message.words.insert(
        message.words.end(),
        {id, version.number, static_cast<int64_t>(version.history), static_cast<int64_t>(dtype)});
  }
  message.text = newest;
  return message;
}

std::optional<ReadRequest> ReadRequest::from_message(const Message& message) {
  const std::vector<int64_t>& words = message.words;
  if (words.size() % kItemWords != kLeadingWords || message.number < tags::kFirstReply ||
      message.number >= tags::kFirstReply + tags::kReplies) {
    return std::nullopt;
  }
  ReadRequest request{.tag = static_cast<int>(message.number),
                      .epoch = message.epoch,
                      .writes = message.writes,
                      .barriers = words[1],
                      .device_hash = static_cast<uint64_t>(words[2]),
                      .newest = message.text};
  if (message.type == Message::Type::kNorm) {
    request.norm_order = std::bit_cast<double>(words[0]);
  }
  for (size_t first = kLeadingWords; first < words.size(); first += kItemWords) {
    const int64_t dtype = words[first + 3];
    if (dtype < 0 || dtype >= c10::NumScalarTypes) {
      return std::nullopt;
    }
    request.items.push_back({words[first],
                             {words[first + 1], static_cast<uint64_t>(words[first + 2])},
                             static_cast<c10::ScalarType>(dtype)});
  }
  return request;
}

}  // namespace lazyshard

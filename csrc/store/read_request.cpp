#include "csrc/store/read_request.h"

#include <bit>

namespace lazyshard {
namespace {

constexpr size_t kLeadingWords = 3;
constexpr size_t kItemWords = 4;
static_assert(kLeadingWords + ReadRequest::kMaxItems * kItemWords <= Message::kMaxWords);
static_assert(kLeadingWords + kItemWords + 2 * ReadRequest::kMaxRanges <= Message::kMaxWords);

}  // namespace

Message ReadRequest::to_message() const {
  Message message{norm_order ? Message::Type::kNorm : Message::Type::kRead, epoch, tag, writes};
  message.words = {norm_order ? std::bit_cast<int64_t>(*norm_order) : std::ssize(ranges), barriers,
                   static_cast<int64_t>(device_hash)};
  for (const auto& [id, version, dtype] : items) {
    message.words.insert(
        message.words.end(),
        {id, version.number, static_cast<int64_t>(version.history), static_cast<int64_t>(dtype)});
  }
  for (const auto& [begin, length] : ranges) {
    message.words.insert(message.words.end(), {begin, length});
  }
  message.text = newest;
  return message;
}

std::optional<ReadRequest> ReadRequest::from_message(const Message& message) {
  std::span<const int64_t> words = message.words;
  std::span<const int64_t> bounds;
  if (message.type == Message::Type::kRead && !words.empty() && words[0] != 0) {
    constexpr size_t kBeforeBounds = kLeadingWords + kItemWords;
    const auto count = static_cast<size_t>(words[0]);
    if (count > kMaxRanges || words.size() != kBeforeBounds + 2 * count) {
      return std::nullopt;
    }
    bounds = words.subspan(kBeforeBounds);
    words = words.first(kBeforeBounds);
  }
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
  for (size_t first = 0; first < bounds.size(); first += 2) {
    request.ranges.push_back({bounds[first], bounds[first + 1]});
  }
  return request;
}

}  // namespace lazyshard

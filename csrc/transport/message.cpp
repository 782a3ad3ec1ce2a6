#include "csrc/transport/message.h"

#include <cstring>

namespace lazyshard {
namespace {

struct MessageHeader {
  int64_t type;
  int64_t epoch;
  int64_t number;
  int64_t writes;
  double order;
  int64_t meetings;
  uint64_t device_hash;
  uint32_t shard_count;
  uint32_t text_size;
};

static_assert(sizeof(MessageHeader) + Message::kMaxShards * sizeof(Wanted) < Message::kMaxBytes);

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  TORCH_INTERNAL_ASSERT(message.shards.size() <= Message::kMaxShards);
  const auto shards = std::as_bytes(std::span(message.shards));
  const size_t room = Message::kMaxBytes - sizeof(MessageHeader) - shards.size();
  const auto text =
      std::as_bytes(std::span(message.text)).first(std::min(room, message.text.size()));
  const MessageHeader header{static_cast<int64_t>(message.type),
                             message.epoch,
                             message.number,
                             message.writes,
                             message.order,
                             message.meetings,
                             message.device_hash,
                             static_cast<uint32_t>(message.shards.size()),
                             static_cast<uint32_t>(text.size())};
  std::vector<std::byte> bytes(sizeof(header) + shards.size() + text.size());
  std::memcpy(bytes.data(), &header, sizeof(header));
  std::copy(text.begin(), text.end(),
            std::copy(shards.begin(), shards.end(), bytes.begin() + sizeof(header)));
  return bytes;
}

std::optional<Message> decode(std::span<const std::byte> bytes) {
  MessageHeader header{};
  if (bytes.size() < sizeof(header)) {
    return std::nullopt;
  }
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes = bytes.subspan(sizeof(header));
  const size_t shard_bytes = size_t{header.shard_count} * sizeof(Wanted);
  if (header.type < 0 || header.type > static_cast<int64_t>(Message::Type::kPing) ||
      header.shard_count > Message::kMaxShards || shard_bytes + header.text_size > bytes.size()) {
    return std::nullopt;
  }
  Message message{static_cast<Message::Type>(header.type), header.epoch, header.number,
                  header.writes, header.order};
  message.meetings = header.meetings;
  message.device_hash = header.device_hash;
  message.shards.resize(header.shard_count);
  std::copy_n(bytes.begin(), shard_bytes,
              std::as_writable_bytes(std::span(message.shards)).begin());
  const auto is_dtype = [](const Wanted& wanted) {
    return 0 <= wanted.dtype && wanted.dtype < c10::NumScalarTypes;
  };
  if (!std::ranges::all_of(message.shards, is_dtype)) {
    return std::nullopt;
  }
  message.text.assign(reinterpret_cast<const char*>(bytes.data() + shard_bytes), header.text_size);
  return message;
}

}  // namespace lazyshard

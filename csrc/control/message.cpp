#include "csrc/control/message.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstring>

namespace lazyshard {
namespace {

struct MessageHeader {
  int64_t type;
  int64_t epoch;
  int64_t number;
  int64_t writes;
  uint32_t word_count;
  uint32_t text_size;
};

static_assert(sizeof(MessageHeader) + Message::kMaxWords * sizeof(int64_t) < Message::kMaxBytes);

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  TORCH_INTERNAL_ASSERT(message.words.size() <= Message::kMaxWords);
  const auto words = std::as_bytes(std::span(message.words));
  const size_t room = Message::kMaxBytes - sizeof(MessageHeader) - words.size();
  const auto text =
      std::as_bytes(std::span(message.text)).first(std::min(room, message.text.size()));
  const MessageHeader header{static_cast<int64_t>(message.type),
                             message.epoch,
                             message.number,
                             message.writes,
                             static_cast<uint32_t>(message.words.size()),
                             static_cast<uint32_t>(text.size())};
  std::vector<std::byte> bytes(sizeof(header) + words.size() + text.size());
  std::memcpy(bytes.data(), &header, sizeof(header));
  std::copy(text.begin(), text.end(),
            std::copy(words.begin(), words.end(), bytes.begin() + sizeof(header)));
  return bytes;
}

std::optional<Message> decode(std::span<const std::byte> bytes) {
  MessageHeader header{};
  if (bytes.size() < sizeof(header)) {
    return std::nullopt;
  }
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes = bytes.subspan(sizeof(header));
  const size_t word_bytes = size_t{header.word_count} * sizeof(int64_t);
  if (header.type < 0 || header.type > static_cast<int64_t>(Message::Type::kPing) ||
      header.word_count > Message::kMaxWords || word_bytes + header.text_size > bytes.size()) {
    return std::nullopt;
  }
  Message message{static_cast<Message::Type>(header.type), header.epoch, header.number,
                  header.writes};
  message.words.resize(header.word_count);
  std::copy_n(bytes.begin(), word_bytes, std::as_writable_bytes(std::span(message.words)).begin());
  message.text.assign(reinterpret_cast<const char*>(bytes.data() + word_bytes), header.text_size);
  return message;
}

}  // namespace lazyshard

#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <span>

#include "csrc/device/memory.h"

namespace lazyshard {

// Memory in several places that travels as one run of bytes. It is used up from the front.
class Pieces {
 public:
  Pieces() = default;
  explicit Pieces(std::span<const Span> spans) {
    pieces_.reserve(spans.size() + 1);
    for (const Span span : spans) {
      if (span.size > 0) {
        pieces_.push_back({span.data, static_cast<size_t>(span.size)});
        size_ += span.size;
      }
    }
  }
  explicit Pieces(Span span) : Pieces(std::span(&span, 1)) {}

  // How many bytes are left.
  int64_t size() const { return size_; }

  // Before any is used.
  void prepend(Span span) {
    pieces_.insert(pieces_.begin(), {span.data, static_cast<size_t>(span.size)});
    size_ += span.size;
  }

  // Returns the bytes for which there was no room.
  std::span<const std::byte> fill_from(std::span<const std::byte> bytes) {
    while (size_ > 0 && !bytes.empty()) {
      const size_t count = std::min(bytes.size(), pieces_[next_].iov_len);
      std::memcpy(pieces_[next_].iov_base, bytes.data(), count);
      bytes = bytes.subspan(count);
      advance(count);
    }
    return bytes;
  }

  // Calls `move`, which is sendmsg or recvmsg, until all has moved or the socket takes or gives no
  // more. Returns its last result.
  template <typename Move>
  int64_t pass_to(Move move) {
    int64_t count = 0;
    for (size_t end = next_; size_ > 0 && next_ == end;) {
      end = std::min<size_t>(pieces_.size(), next_ + IOV_MAX);
      msghdr message{.msg_iov = &pieces_[next_], .msg_iovlen = end - next_};
      count = move(&message);
      advance(std::max<int64_t>(count, 0));
    }
    return count;
  }

 private:
  void advance(size_t count) {
    size_ -= static_cast<int64_t>(count);
    while (count > 0) {
      iovec& piece = pieces_[next_];
      const size_t used = std::min(count, piece.iov_len);
      piece = {static_cast<std::byte*>(piece.iov_base) + used, piece.iov_len - used};
      count -= used;
      next_ += piece.iov_len == 0 ? 1 : 0;
    }
  }

  std::vector<iovec> pieces_;
  size_t next_ = 0;
  int64_t size_ = 0;
};

}  // namespace lazyshard

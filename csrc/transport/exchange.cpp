#include "csrc/transport/exchange.h"

#include <ATen/ops/from_blob.h>

namespace lazyshard {

std::vector<int64_t> packed_offsets(std::span<const int64_t> sizes) {
  std::vector<int64_t> offsets(sizes.size() + 1);
  int64_t& end = offsets.back();
  for (const bool packed : {true, false}) {
    for (size_t index = 0; index < sizes.size(); ++index) {
      if ((sizes[index] < kPackBelow) == packed) {
        offsets[index] = end;
        end += round_up(sizes[index], kPackAlignment);
      }
    }
  }
  return offsets;
}

Exchange::~Exchange() {
  if (done_ == works_.size()) {
    return;
  }
  // gloo cannot cancel, and may still write to these buffers.
  const std::lock_guard lock(channel_.mutex_);
  for (Posted& posted : std::span(works_).subspan(done_)) {
    channel_.abandoned_works_.push_back(std::move(posted.work));
  }
  channel_.abandoned_buffers_.insert(channel_.abandoned_buffers_.end(), memory_.begin(),
                                     memory_.end());
}

std::byte* Exchange::scratch(int64_t size) {
  keep(channel_.pool().take(size));
  return span_of(memory_.back()).data;
}

void Exchange::send(int peer, int tag, Span bytes) { post(peer, tag, bytes, true); }

void Exchange::receive(int peer, int tag, Span bytes) { post(peer, tag, bytes, false); }

void Exchange::send(int peer, int tag, std::span<const Span> parts, Parts layout) {
  post(peer, tag, parts, layout, true);
}

void Exchange::receive(int peer, int tag, std::span<const Span> parts, Parts layout) {
  post(peer, tag, parts, layout, false);
}

void Exchange::post(int peer, int tag, Span bytes, bool sending) {
  if (bytes.size == 0) {
    return;
  }
  channel_.control_messages_ += sending && tag == tags::kAgreement ? 1 : 0;
  std::vector<at::Tensor> tensors{at::from_blob(bytes.data, {bytes.size}, at::kByte)};
  c10d::Backend& backend = *channel_.backend_;
  try {
    works_.push_back(
        {sending ? backend.send(tensors, peer, tag) : backend.recv(tensors, peer, tag), peer});
  } catch (const std::exception&) {
    channel_.lost(peer);
  }
}

void Exchange::post(int peer, int tag, std::span<const Span> parts, Parts layout, bool sending) {
  std::vector<Span> short_parts;
  Span packed;
  for (const Span part : parts) {
    if (part.size >= kPackBelow) {
      post(peer, tag, part, sending);
    } else if (part.size > 0) {
      short_parts.push_back(part);
      packed.size = round_up(packed.size, kPackAlignment) + part.size;
    }
  }
  if (short_parts.empty()) {
    return;
  }
  if (layout == Parts::kPacked || short_parts.size() == 1) {
    post(peer, tag, {short_parts.front().data, packed.size}, sending);
    return;
  }
  packed.data = scratch(packed.size);
  auto repack = [parts = std::move(short_parts), next = packed.data, sending]() mutable {
    for (const Span part : parts) {
      copy_bytes(sending ? next : part.data, {sending ? part.data : next, part.size}, at::kCPU);
      next += round_up(part.size, kPackAlignment);
    }
  };
  if (sending) {
    repack();
  } else {
    then(std::move(repack));
  }
  post(peer, tag, packed, sending);
}

bool Exchange::poll() {
  for (; done_ < works_.size(); ++done_) {
    bool complete = false;
    try {
      complete = channel_.ticker_->wait(*works_[done_].work);
    } catch (const std::exception&) {
      channel_.lost(works_[done_].peer);
    }
    if (!complete) {
      return false;
    }
  }
  for (const auto& step : std::exchange(steps_, {})) {
    step();
  }
  memory_.clear();
  return true;
}

}  // namespace lazyshard

#include "csrc/control/agreement.h"

#include "csrc/control/exchange.h"

namespace lazyshard {
namespace {

// A failed wait leaves its buffer with the link, so these never give it the caller's memory.
at::Tensor receive_bytes(Channel& channel, int peer, int64_t size, std::string_view doing) {
  at::Tensor buffer = allocate_bytes(size, at::kCPU);
  Exchange exchange(channel);
  exchange.keep(buffer);
  exchange.receive(peer, tags::kAgreement, span_of(buffer));
  channel.await(exchange, doing);
  return buffer;
}

void send_bytes(Channel& channel, std::span<const int> peers, Span bytes, std::string_view doing) {
  if (peers.empty()) {
    return;
  }
  const at::Tensor buffer = allocate_bytes(bytes.size, at::kCPU);
  copy_bytes(span_of(buffer).data, bytes, at::kCPU);
  Exchange exchange(channel);
  exchange.keep(buffer);
  for (const int peer : peers) {
    exchange.send(peer, tags::kAgreement, span_of(buffer));
  }
  channel.await(exchange, doing);
}

// Among the first `roots` ranks, in one hop. Each combines them in rank order.
void all_reduce_at_top(Channel& channel, int roots, Span mine, Combine combine,
                       std::string_view doing) {
  Exchange exchange(channel);
  std::vector<at::Tensor> values;
  for (int rank = 0; rank < roots; ++rank) {
    exchange.keep(values.emplace_back(allocate_bytes(mine.size, at::kCPU)));
  }
  const Span own = span_of(values[channel.rank()]);
  copy_bytes(own.data, mine, at::kCPU);
  for (int peer = 0; peer < roots; ++peer) {
    if (peer != channel.rank()) {
      exchange.receive(peer, tags::kAgreement, span_of(values[peer]));
      exchange.send(peer, tags::kAgreement, own);
    }
  }
  channel.await(exchange, doing);
  copy_bytes(mine.data, span_of(values[0]), at::kCPU);
  for (int rank = 1; rank < roots; ++rank) {
    combine(mine.data, span_of(values[rank]).data);
  }
}

}  // namespace

int tree_parent(int rank) { return std::max(rank / 2 - 1, 0); }

std::vector<int> tree_children(int rank, int size) {
  std::vector<int> children;
  for (int child = rank == 0 ? 1 : 2 * rank + 2; child < std::min(size, 2 * rank + 4); ++child) {
    children.push_back(child);
  }
  return children;
}

// Up to four ranks all tell each other. More make two binary trees, whose roots do.
void all_reduce_bytes(Channel& channel, std::span<std::byte> bytes, Combine combine,
                      std::string_view doing) {
  const Span mine{bytes.data(), std::ssize(bytes)};
  const int rank = channel.rank();
  const int size = channel.size();
  const int roots = size <= 4 ? size : 2;
  std::vector<int> children;
  for (int child = 2 * rank + 2; roots < size && child < std::min(size, 2 * rank + 4); ++child) {
    combine(mine.data, span_of(receive_bytes(channel, child, mine.size, doing)).data);
    children.push_back(child);
  }
  if (rank >= roots) {
    const int parent = rank / 2 - 1;
    send_bytes(channel, std::array{parent}, mine, doing);
    copy_bytes(mine.data, span_of(receive_bytes(channel, parent, mine.size, doing)), at::kCPU);
  } else if (roots > 1) {
    all_reduce_at_top(channel, roots, mine, combine, doing);
  }
  send_bytes(channel, children, mine, doing);
}

void broadcast(Channel& channel, Span bytes, std::string_view doing) {
  if (channel.rank() > 0) {
    const at::Tensor theirs =
        receive_bytes(channel, tree_parent(channel.rank()), bytes.size, doing);
    copy_bytes(bytes.data, span_of(theirs), at::kCPU);
  }
  send_bytes(channel, tree_children(channel.rank(), channel.size()), bytes, doing);
}

std::string first_text(Channel& channel, const std::string& text) {
  constexpr std::string_view kDoing = "to compare notes";
  using Claim = std::array<int64_t, 2>;  // Rank and length.
  std::array<Claim, 1> claim{
      Claim{text.empty() ? channel.size() : channel.rank(), std::ssize(text)}};
  all_reduce<Claim>(
      channel, claim, [](Claim a, Claim b) { return std::min(a, b); }, kDoing);
  const auto [rank, length] = claim[0];
  std::string result = rank == channel.rank() ? text : std::string(length, '\0');
  all_reduce<char>(channel, result, std::bit_or<char>(), kDoing);
  return result;
}

std::string first_text_aside(Channel& channel, int64_t series, std::string text) {
  const int tag = tags::kFirstAside + static_cast<int>(series % tags::kAsides);
  constexpr int64_t kLongest = 4096;
  TORCH_INTERNAL_ASSERT(std::ssize(text) < kLongest);
  text.resize(kLongest);
  const auto deadline = std::chrono::steady_clock::now() + channel.timeout();
  const auto pass = [&](int peer, bool sends) {
    const at::Tensor buffer = allocate_bytes(kLongest, at::kCPU);
    copy_bytes(span_of(buffer).data, {reinterpret_cast<std::byte*>(text.data()), kLongest},
               at::kCPU);
    Exchange exchange(channel);
    exchange.keep(buffer);
    sends ? exchange.send(peer, tag, span_of(buffer))
          : exchange.receive(peer, tag, span_of(buffer));
    while (!exchange.poll()) {
      channel.watchdog().check(Fault::kDeadlock);
      TORCH_CHECK_WITH(DistError, std::chrono::steady_clock::now() < deadline, "lazyshard: rank ",
                       channel.global_rank(), " has waited too long for rank ",
                       channel.global_rank(peer),
                       "'s part of a background save. Check its disk, or pass a longer timeout to "
                       "shard().");
    }
    return std::string(reinterpret_cast<const char*>(span_of(buffer).data), kLongest);
  };
  if (channel.rank() > 0) {
    pass(0, /*sends=*/true);
    text = pass(0, /*sends=*/false);
  }
  for (const bool sends : {false, true}) {
    for (int peer = 1; channel.rank() == 0 && peer < channel.size(); ++peer) {
      const std::string theirs = pass(peer, sends);
      text = text[0] == '\0' ? theirs : text;
    }
  }
  return text.substr(0, text.find('\0'));
}

std::string first_error(Channel& channel, std::string_view what, c10::function_ref<void()> step) {
  std::string mine;
  try {
    step();
  } catch (const c10::Error& error) {
    mine = c10::str("rank ", channel.global_rank(), " could not ", what, " (", error.msg(), ")");
  }
  return first_text(channel, mine);
}

}  // namespace lazyshard

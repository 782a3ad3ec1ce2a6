#include "csrc/transport/unplanned_lane.h"

#include "csrc/transport/norms.h"

namespace lazyshard {
namespace {

// Calls `visit(first, count)` for runs that fit in one request.
template <typename Visit>
void in_requests(size_t total, Visit visit) {
  for (size_t first = 0; first < total; first += Message::kMaxShards) {
    visit(first, std::min(Message::kMaxShards, total - first));
  }
}

std::vector<double> norms_on_host(std::span<const Content> contents, double order) {
  if (order == UnplannedLane::kStampsOnly) {
    return std::vector<double>(contents.size());
  }
  std::vector<double> norms;
  for (const Content& content : contents) {
    const auto compute = [&] { return partial_norm(content.data, order); };
    norms.push_back(
        compute_to_host(content.data.device(), content.written, compute).item<double>());
  }
  return norms;
}

}  // namespace

Message UnplannedLane::make_request(Message::Type type, std::span<const Target> targets) {
  Message request{type, ledger_.epoch(), tags::kFirstReply + requests_++ % tags::kReplies,
                  ledger_.writes()};
  std::vector<Content> contents;
  for (const auto& [shard, offset, dtype] : targets) {
    TORCH_CHECK(!shard->writing, "lazyshard: rank ", channel_.job_rank(), " read ", shard->name,
                " while it was being written. Read gradients once backward() has returned.");
    ledger_.mark_read(*shard);
    request.shards.push_back({shard->id, shard->now.stamp, static_cast<int64_t>(dtype)});
    contents.push_back(shard->now);
  }
  request.meetings = ledger_.meetings();
  request.device_hash = ledger_.device_hash(contents);
  targets.front().shard->counters->requests += channel_.size() - 1;
  return request;
}

TransferPtr UnplannedLane::fetch(std::span<const Target> targets, const at::Tensor& buffer) {
  channel_.check(kReadable);
  auto exchange = std::make_unique<Exchange>(channel_);
  exchange->keep(buffer);
  // Where the peers' parts land: in place, or for an accelerator on the host first.
  std::vector<std::pair<at::Tensor, at::Tensor>> uploads;  // To and from.
  const auto land = [&](const Target& target, int peer) {
    const Span place =
        target.shard->part_of(span_of(buffer).data + target.offset, peer, target.dtype);
    if (buffer.is_cpu()) {
      return place;
    }
    const at::Tensor host = allocate_pinned(place.size);
    exchange->keep(host);
    uploads.emplace_back(alias(place, at::kByte, buffer), host);
    return span_of(host);
  };
  in_requests(targets.size(), [&](size_t first, size_t count) {
    const Message request = make_request(Message::Type::kRead, targets.subspan(first, count));
    for (const int peer : channel_.peers()) {
      std::vector<Span> parts;
      for (const Target& target : targets.subspan(first, count)) {
        parts.push_back(land(target, peer));
      }
      // A request that nobody waits for could be heard after its tensors are gone.
      if (std::ranges::any_of(parts, &Span::size)) {
        exchange->receive(peer, static_cast<int>(request.number), parts, Parts::kScattered);
        channel_.post(peer, request);
      }
    }
  });
  for (const auto& [shard, offset, dtype] : targets) {
    const Span mine = shard->part_of(span_of(buffer).data + offset, channel_.rank(), dtype);
    if (shard->offloaded) {  // A copy, since the shard may be written before the upload.
      const at::Tensor host = allocate_pinned(mine.size).view(dtype).copy_(shard->now.data);
      uploads.emplace_back(alias(mine, dtype, buffer), host);
    } else if (dtype == shard->dtype) {
      copy_bytes(mine.data, span_of(shard->now.data), shard->device);
    } else {
      alias(mine, dtype, buffer).copy_(shard->now.data);
    }
  }
  if (!buffer.is_cpu()) {
    exchange->then([uploads, device = buffer.device(), started = mark_stream(buffer.device())] {
      const OnSideStream on_side(Side::kUpload, device, started);
      for (const auto& [to, from] : uploads) {
        to.copy_(from, /*non_blocking=*/true);
      }
      mark_stream(device)->synchronize();
    });
  }
  return exchange;
}

std::vector<double> UnplannedLane::norms(std::span<Shard* const> shards, double order) {
  channel_.check(kReadable);
  const Fault tolerated = channel_.fault();
  const auto count = std::ssize(shards);
  const at::Tensor answers =
      allocate_bytes(channel_.size() * count * int64_t{sizeof(double)}, at::kCPU);
  auto* partial = reinterpret_cast<double*>(span_of(answers).data);
  Exchange exchange(channel_);
  exchange.keep(answers);
  std::vector<Target> targets;
  for (Shard* shard : shards) {
    targets.push_back({shard, 0, shard->dtype});
  }
  in_requests(shards.size(), [&](size_t first, size_t length) {
    Message request = make_request(Message::Type::kNorm, std::span(targets).subspan(first, length));
    request.order = order;
    for (const int peer : channel_.peers()) {
      exchange.receive(peer, static_cast<int>(request.number),
                       {reinterpret_cast<std::byte*>(partial + peer * count + first),
                        static_cast<int64_t>(length * sizeof(double))});
      channel_.post(peer, request);
    }
  });
  std::vector<Content> mine;
  std::ranges::transform(shards, std::back_inserter(mine), &Shard::now);
  std::ranges::copy(norms_on_host(mine, order), partial + channel_.rank() * count);
  channel_.await(exchange, "for the parts of a norm", {}, tolerated);

  std::vector<double> norms(partial, partial + count);
  for (int64_t index = count; index < channel_.size() * count; ++index) {
    norms[index % count] = combine_norms(norms[index % count], partial[index], order);
  }
  return norms;
}

void UnplannedLane::handle(int source, const Message& request) {
  if (request.number < tags::kFirstReply || request.number >= tags::kFirstReply + tags::kReplies) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (Request pending{source, request}; !try_answer(pending)) {
    early_.push_back(std::move(pending));
  }
}

void UnplannedLane::catch_up() {
  const std::lock_guard lock(mutex_);
  std::erase_if(early_, [&](const Request& request) { return try_answer(request); });
}

bool UnplannedLane::try_answer(const Request& request) {
  using State = Ledger::Lookup::State;
  // The missing write will never come if this rank has made as many as the asker, is at a meeting,
  // which cannot end while the asker waits, or can make no more.
  const bool stuck =
      channel_.failed() ||
      (ledger_.epoch() == request.message.epoch && ledger_.meetings() == request.message.meetings &&
       (ledger_.at_meeting() || ledger_.writes() >= request.message.writes));
  const int asker = channel_.job_rank(request.source);
  const auto refuse = [&](const auto&... words) {
    channel_.report(c10::str(words...), Fault::kWrongValue);
    return true;
  };
  std::vector<Content> contents;
  std::string name;
  for (const Wanted& wanted : request.message.shards) {
    // After a fault this rank may never end a fence that the asker has passed.
    Ledger::Lookup found = ledger_.find(channel_.failed() ? 0 : request.message.epoch, wanted);
    if (found.state == State::kBeingWritten || (found.state == State::kLater && !stuck)) {
      return false;
    }
    if (found.state == State::kGone) {
      return refuse("rank ", asker, " read ", found.name, " after rank ", channel_.job_rank(),
                    " had overwritten or freed it. Inside optimizer.step() and "
                    "lazyshard.collective() every rank must run the same ops; read it outside. ",
                    ledger_.advice_on_writes());
    }
    if (found.state != State::kReady) {
      const bool differs = found.state == State::kDiffers;
      return refuse("ranks ", asker, " and ", channel_.job_rank(), " made different writes to ",
                    found.name, differs ? ": other ops, or other values. " : ". ",
                    ledger_.advice_on_writes(), differs ? " " : "",
                    differs ? Ledger::kAdviceOnValues : "");
    }
    name = contents.empty() ? std::move(found.name) : name;
    contents.push_back(std::move(found.content));
  }
  // A fence that ends meanwhile has compared the hashes itself.
  if (ledger_.device_hash(contents) != request.message.device_hash &&
      ledger_.epoch() == request.message.epoch) {
    return refuse("ranks ", asker, " and ", channel_.job_rank(), " wrote different values to ",
                  name, " or to a tensor before it. ", Ledger::kAdviceOnValues);
  }
  answer(request, contents);
  return true;
}

void UnplannedLane::answer(const Request& request, std::span<const Content> contents) {
  const int tag = static_cast<int>(request.message.number);
  auto reply = std::make_unique<Exchange>(channel_);
  if (request.message.type == Message::Type::kNorm) {
    const std::vector<double> norms = norms_on_host(contents, request.message.order);
    const auto bytes = std::as_bytes(std::span(norms));
    std::byte* copy = reply->scratch(std::ssize(bytes));
    std::ranges::copy(bytes, copy);
    reply->send(request.source, tag, {copy, std::ssize(bytes)});
  } else {
    std::vector<Span> parts;
    for (const Content& content : contents) {
      const auto dtype = static_cast<c10::ScalarType>(request.message.shards[parts.size()].dtype);
      const at::Tensor host = compute_to_host(content.data.device(), content.written,
                                              [&] { return content.data.to(dtype); });
      reply->keep(host);
      parts.push_back(span_of(host));
    }
    reply->send(request.source, tag, parts, Parts::kScattered);
  }
  channel_.finish_later(std::move(reply));
}

}  // namespace lazyshard

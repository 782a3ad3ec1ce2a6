#include "csrc/store/shard_server.h"

#include "csrc/control/exchange.h"
#include "csrc/store/norms.h"

namespace lazyshard {

ShardServer::ShardServer(Channel& channel, ShardStore& store) : channel_(channel), store_(store) {
  for (const Message::Type type : {Message::Type::kRead, Message::Type::kNorm}) {
    channel.subscribe(type,
                      [this](int source, const Message& message) { handle(source, message); });
  }
}

void ShardServer::handle(int source, const Message& message) {
  std::optional<ReadRequest> request = ReadRequest::from_message(message);
  if (!request) {
    return;
  }
  Pending pending{source, std::move(*request)};
  if (const std::lock_guard lock(mutex_); !look_up(pending)) {
    early_.push_back(std::move(pending));
    return;
  }
  answer(pending);
}

void ShardServer::catch_up() {
  std::vector<Pending> due;
  {
    const std::lock_guard lock(mutex_);
    for (Pending& pending : std::exchange(early_, {})) {
      (look_up(pending) ? due : early_).push_back(std::move(pending));
    }
  }
  for (const Pending& pending : due) {
    channel_.run_handler(pending.reader, [&] { answer(pending); });
  }
}

// Finds the snapshots, or a reason to refuse. False if the request has to wait for this rank.
bool ShardServer::look_up(Pending& pending) {
  using State = ShardStore::Lookup::State;
  const ReadRequest& request = pending.request;
  const bool failed = channel_.watchdog().failed();
  // The missing write will never come if this rank has made as many as the reader, is at a barrier,
  // which cannot end while the reader waits, or can make no more.
  const bool stuck =
      failed || (store_.epoch() == request.epoch && store_.barriers() == request.barriers &&
                 (store_.at_barrier() || store_.writes() >= request.writes));
  const int reader = channel_.global_rank(pending.reader);
  std::vector<Snapshot> snapshots;
  for (const ReadRequest::Item& item : request.items) {
    // After a fault this rank may never end a fence that the reader has passed.
    ShardStore::Lookup found = store_.find(failed ? 0 : request.epoch, item.id, item.version);
    if (found.state == State::kBeingWritten || (found.state == State::kLater && !stuck)) {
      return false;
    }
    if (found.state == State::kGone) {
      if (found.name.empty()) {
        found.name = request.newest + (request.items.size() > 1 ? " or a tensor beside it" : "");
      }
      pending.refusal =
          c10::str("rank ", reader, " read ", found.name, " after rank ", channel_.global_rank(),
                   " had overwritten or freed it. Inside lazyshard.collective() and the steps of "
                   "torch's optimizers every rank must run the same ops; read it outside.");
      return true;
    }
    if (found.state != State::kReady) {
      const bool differs = found.state == State::kDiffers;
      pending.refusal =
          c10::str("ranks ", reader, " and ", channel_.global_rank(), " made different writes to ",
                   found.name.empty() ? request.newest : found.name,
                   differs ? ": other ops, or other values. " : ". ", WriteLog::kAdviceOnWrites,
                   differs ? " " : "", differs ? WriteLog::kAdviceOnValues : "");
      return true;
    }
    if (snapshots.empty()) {
      pending.first_name = std::move(found.name);
    }
    snapshots.push_back(std::move(found.snapshot));
  }
  pending.snapshots = std::move(snapshots);
  return true;
}

void ShardServer::answer(const Pending& pending) {
  const ReadRequest& request = pending.request;
  std::string refusal = pending.refusal;
  // A fence that ends meanwhile has compared the hashes itself.
  if (refusal.empty() && store_.device_hash(pending.snapshots) != request.device_hash &&
      store_.epoch() == request.epoch) {
    refusal = c10::str("ranks ", channel_.global_rank(pending.reader), " and ",
                       channel_.global_rank(), " wrote different values to ", pending.first_name,
                       " or to a tensor before it. ", WriteLog::kAdviceOnValues);
  }
  if (!refusal.empty()) {
    channel_.watchdog().report(refusal, Fault::kWrongValue);
    return;
  }

  Exchange reply(channel_);
  if (request.norm_order) {
    std::vector<double> norms(pending.snapshots.size());
    for (size_t item = 0; *request.norm_order != ReadRequest::kVersionsOnly && item < norms.size();
         ++item) {
      const auto& [version, data, written, hashes] = pending.snapshots[item];
      const at::Tensor host = downloader_.to_host(data, written, data.scalar_type());
      norms[item] = partial_norm(host, *request.norm_order).item<double>();
    }
    const auto bytes = std::as_bytes(std::span(norms));
    std::byte* copy = reply.scratch(std::ssize(bytes));
    std::ranges::copy(bytes, copy);
    reply.send(pending.reader, request.tag, {copy, std::ssize(bytes)});
    return;
  }
  std::vector<Span> parts;
  for (const Snapshot& snapshot : pending.snapshots) {
    const c10::ScalarType dtype = request.items[parts.size()].dtype;
    const auto add = [&](const at::Tensor& data) {
      const at::Tensor host = downloader_.to_host(data, snapshot.written, dtype);
      reply.keep(host);
      parts.push_back(span_of(host));
    };
    if (request.ranges.empty()) {
      add(snapshot.data);
    }
    for (const auto& [begin, length] : request.ranges) {
      add(snapshot.data.narrow(0, begin, length));
    }
  }
  reply.send(pending.reader, request.tag, parts);
}

}  // namespace lazyshard

#include "csrc/runtime/sharding.h"

#include <ATen/ops/empty.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/partition.h"
#include "csrc/runtime/pins.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/exchange.h"
#include "csrc/transport/shared_memory.h"

namespace lazyshard {
namespace {

constexpr std::string_view kSharding = "shard()";
constexpr std::string_view kStarting = "for rank 0's values";

// This rank's part of rank 0's values, for each of the dense `tensors`.
std::vector<at::Tensor> scatter_from_first(Channel& channel,
                                           const std::vector<at::Tensor>& tensors) {
  Exchange exchange(channel);
  std::vector<at::Tensor> mine;
  std::vector<std::vector<Span>> parts(channel.size());
  for (const at::Tensor& tensor : tensors) {
    const ChunkLayout layout(tensor.numel(), channel.size());
    if (channel.rank() == 0) {
      const at::Tensor flat = flatten_like(tensor, tensor).cpu();
      mine.push_back(part_of(flat, layout, 0));
      for (int peer = 1; peer < channel.size(); ++peer) {
        parts[peer].push_back(span_of(part_of(flat, layout, peer)));
      }
    } else {
      mine.push_back(at::empty({layout.length(channel.rank())}, tensor.scalar_type()));
      parts[0].push_back(span_of(mine.back()));
    }
    exchange.keep(mine.back());
  }
  exchange.receive(0, tags::kSetup, parts[0], Parts::kScattered);
  for (int peer = 1; peer < channel.size(); ++peer) {
    exchange.send(peer, tags::kSetup, parts[peer], Parts::kScattered);
  }
  channel.await(exchange, kStarting);
  return mine;
}

void copy_from_first(Channel& channel, const at::Tensor& tensor) {
  if (channel.size() > 1 && tensor.numel() > 0) {
    const at::Tensor host = tensor.to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true,
                                      at::MemoryFormat::Contiguous);
    broadcast(channel, span_of(host), kStarting);
    if (channel.rank() > 0 && !tensor.cpu().equal(host)) {  // An expanded buffer cannot be written.
      tensor.copy_(host);
    }
  }
}

// The fences around a change to what is sharded. Nobody reads between them.
template <typename Change>
void between_fences(Team& team, const Manifest& manifest, Change change) {
  const auto held = team.lock();
  const NoDispatchGuard hidden;
  const Phase after = team.in_scope() ? Phase::kScope : Phase::kForward;
  for (const NamedTensor& parameter : manifest.parameters) {
    make_cast_plain(parameter.tensor);
  }
  team.fence(kSharding, Phase::kScope);
  try {
    check_manifest(team, manifest);
    change();
  } catch (const c10::ValueError&) {
    team.fence(kSharding, after);
    throw;
  }
  team.fence("the end of shard()", after);
}

class ModelBuilder {
 public:
  ModelBuilder(Team& team, const Manifest& manifest, Model& model)
      : team_(team),
        manifest_(manifest),
        model_(model),
        ties_(find_ties(manifest.parameters)),
        device_(manifest.parameters.front().tensor.device()) {}

  // Returns why shared memory was not used, if it was worth a try.
  std::string build() {
    std::vector<Weight> weights;
    for (size_t index = 0; index < ties_.size(); ++index) {
      const auto& [name, tensor] = manifest_.parameters[index];
      if (ties_[index] == index) {
        owners_.push_back(&manifest_.parameters[index]);
        weights.push_back({name.substr(1), gathered_size(tensor, team_.size())});
        total_bytes_ += weights.back().bytes;
      }
    }
    std::string obstacle = choose_transport();
    size_t begin = 0;
    for (const size_t end : partition(weights, manifest_.max_gathered_bytes)) {
      add_unit(std::span(owners_).subspan(begin, end - begin));
      begin = end;
    }
    open_window();
    if (shared_.readable.defined()) {
      team_.agree("the filling of shared memory", 0);  // Each page is placed by its owner.
      shared_.populate();
    }
    for (size_t index = 0; index < ties_.size(); ++index) {
      const at::Tensor& tensor = manifest_.parameters[index].tensor;
      const at::Tensor& owner = manifest_.parameters[ties_[index]].tensor;
      if (!same_storage(tensor, owner)) {
        rebind(tensor, owner.as_strided(tensor.sizes(), tensor.strides()));
      }
      team_.parameters().add(tensor);
    }
    return obstacle;
  }

 private:
  std::string choose_transport() {
    const Transport wish = manifest_.transport;
    std::string obstacle;
    if (device_.is_cpu() && (wish == Transport::kAuto || wish == Transport::kShm)) {
      collectives_ = team_.shared_collectives(obstacle);
      if (collectives_ != nullptr) {
        shared_ = share_memory(team_.channel(), total_bytes_);
        obstacle = shared_.obstacle;
      }
      TORCH_CHECK_VALUE(obstacle.empty() || wish == Transport::kAuto,
                        "lazyshard: transport='shm' cannot be used: ", obstacle,
                        ". Use 'c10d' or 'auto'.");
    }
    if (!shared_.writable.defined()) {
      collectives_ = &team_.collectives(device_, wish);
    }
    return obstacle;
  }

  void add_unit(std::span<const NamedTensor* const> members) {
    Unit& unit = *model_.units.emplace_back(std::make_unique<Unit>());
    unit.id = team_.next_unit_id();
    unit.collectives = collectives_;
    unit.counters = model_.counters;
    Parcel& parcel = unit.parcel;

    std::vector<int64_t> chunk_bytes;
    std::vector<at::Tensor> whole;
    for (const NamedTensor* member : members) {
      const at::Tensor& tensor = member->tensor;
      chunk_bytes.push_back(ChunkLayout(tensor.numel(), team_.size()).chunk() *
                            tensor.element_size());
      if (ShardedStorage::of(tensor) == nullptr) {
        whole.push_back(as_dense(tensor));
      }
    }
    const std::vector<int64_t> slab_offsets = packed_offsets(chunk_bytes);
    const bool shared = shared_.writable.defined();
    const at::Tensor memory =
        shared ? shared_.writable : allocate_bytes(slab_offsets.back(), device_);
    const std::vector<at::Tensor> parts = scatter_from_first(team_.channel(), whole);

    size_t next_whole = 0;
    for (size_t seat = 0; seat < members.size(); ++seat) {
      const auto& [name, tensor] = *members[seat];
      const ChunkLayout layout(tensor.numel(), team_.size());
      const int64_t offset = shared ? shared_used_ + parcel.bytes + team_.rank() * chunk_bytes[seat]
                                    : slab_offsets[seat];
      const at::Tensor chunk =
          alias({span_of(memory).data + offset, chunk_bytes[seat]}, tensor.scalar_type(), memory);
      const at::Tensor home = chunk.narrow(0, 0, layout.length(team_.rank()));
      if (ShardedStorage::of(tensor) == nullptr) {
        const at::Tensor& dense = whole[next_whole];
        auto shard =
            std::make_shared<Shard>(name, layout, home.copy_(parts[next_whole++]), model_.counters);
        rebind(tensor, team_.create(std::move(shard), dense.sizes(), dense.strides(), kSharding));
      }
      const ShardPtr& shard = ShardedStorage::of(tensor)->shared_shard();
      team_.ledger().move_home(*shard, home);
      shard->counters = model_.counters;
      shard->unit = &unit;
      shard->seat = seat;
      parcel.members.push_back({shard, parcel.bytes, chunk, chunk});
      parcel.bytes += gathered_size(tensor, team_.size());
    }
    if (shared) {
      unit.mapping = shared_.readable.narrow(0, shared_used_, parcel.bytes);
      shared_used_ += parcel.bytes;
    }
  }

  void open_window() {
    std::array<int64_t, 2> largest{};
    for (const auto& unit : model_.units) {
      largest[0] = std::max(largest[0], unit->parcel.bytes);
      std::ranges::sort(largest);
    }
    constexpr int64_t kAlignment = 64;
    const int64_t wish = manifest_.max_gathered_bytes.value_or(largest[0] + largest[1]);
    const int64_t capacity = std::min(wish, total_bytes_) / kAlignment * kAlignment;
    model_.window = std::make_unique<Window>(capacity, device_);
    model_.counters->window_bytes = capacity;
    Unit* previous = nullptr;
    for (const auto& unit : model_.units) {
      unit->window = model_.window.get();
      unit->successor[static_cast<size_t>(Phase::kBackward)] = previous;
      if (previous != nullptr) {
        previous->successor[static_cast<size_t>(Phase::kForward)] = unit.get();
      }
      previous = unit.get();
    }
  }

  Team& team_;
  const Manifest& manifest_;
  Model& model_;
  const std::vector<size_t> ties_;
  const c10::Device device_;
  std::vector<const NamedTensor*> owners_;  // The first of each set of tied parameters.
  int64_t total_bytes_ = 0;
  Collectives* collectives_ = nullptr;
  SharedMemory shared_;
  int64_t shared_used_ = 0;
};

}  // namespace

ShardResult shard_model(Team& team, Manifest manifest, std::optional<int64_t> model_id) {
  auto model = std::make_unique<Model>();
  model->counters = std::make_shared<Counters>();
  std::erase_if(manifest.parameters, [&](const NamedTensor& named) {
    const ShardedStorage* storage = ShardedStorage::of(named.tensor);
    if (storage != nullptr && !is_whole_view(named.tensor)) {
      unshard_in_place(named.tensor);
      return false;
    }
    if (storage == nullptr || !model_id) {
      return false;
    }
    const Shard& shard = storage->shard();
    if (shard.counters->model == *model_id) {
      model->counters = shard.counters;
    }
    const bool taken = shard.unit != nullptr && shard.counters->model != *model_id;
    if (taken) {
      Team::of(*storage).parameters().add(named.tensor);
    }
    return taken;
  });

  static std::atomic<int64_t> model_count = 0;
  ShardResult result{model->counters->model = model_id ? *model_id : ++model_count, ""};
  between_fences(team, manifest, [&] {
    if (!manifest.parameters.empty()) {
      result.fallback = ModelBuilder(team, manifest, *model).build();
      team.models().push_back(std::move(model));
    }
    for (const auto& [name, replica] : manifest.replicas) {
      if (!team.replicas().contains(replica)) {
        copy_from_first(team.channel(), replica);
        team.replicas().add(replica);
      }
    }
    for (const auto& [name, buffer] : manifest.buffers) {
      copy_from_first(team.channel(), buffer);
    }
  });
  return result;
}

bool is_seated(const at::Tensor& parameter) {
  if (!is_whole_view(parameter)) {
    return false;
  }
  const ShardedStorage& storage = *ShardedStorage::of(parameter);
  return storage.shard().unit != nullptr && Team::of(storage).parameters().contains(parameter);
}

at::Tensor shard_alone(Team& team, const at::Tensor& tensor) {
  const at::Tensor plain = ShardedStorage::of(tensor) != nullptr ? plain_copy(tensor) : tensor;
  const std::string name = c10::str("the tensor of shape ", tensor.sizes());
  Manifest manifest;
  manifest.parameters.push_back({"the tensor", plain});
  at::Tensor sharded;
  between_fences(team, manifest, [&] {
    const at::Tensor dense = as_dense(plain);
    at::Tensor mine = scatter_from_first(team.channel(), {dense})[0].to(
        dense.device(), dense.scalar_type(), false, /*copy=*/true);
    auto shard = std::make_shared<Shard>(name, ChunkLayout(dense.numel(), team.size()),
                                         std::move(mine), std::make_shared<Counters>());
    sharded = team.create(std::move(shard), dense.sizes(), dense.strides(), kSharding);
    team.parameters().add(sharded);
  });
  return sharded.set_requires_grad(tensor.requires_grad());
}

}  // namespace lazyshard

#include "csrc/runtime/model_builder.h"

#include "csrc/runtime/partition.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/exchange.h"
#include "csrc/transport/scatter.h"
#include "csrc/transport/shared_memory.h"

namespace lazyshard {
namespace {

class ModelBuilder {
 public:
  ModelBuilder(Team& team, const Manifest& manifest, Model& model)
      : team_(team),
        manifest_(manifest),
        model_(model),
        ties_(find_ties(manifest.parameters)),
        device_(manifest.target_device()),
        offloads_(manifest.offload && !device_.is_cpu()) {}

  std::string build() {
    find_seats();
    std::string obstacle = choose_transport();
    std::vector<Weight> weights;
    for (Seat& seat : seats_) {
      const std::string& name = seat.named->name;
      seat.room =
          mapped_.readable.defined() ? seat.named->tensor.scalar_type() : room_for(*seat.named);
      weights.push_back(
          {name.substr(1, name.size() - 2), gathered_size(seat.layout, seat.room, device_)});
    }
    size_t begin = 0;
    for (const size_t end : partition(weights, manifest_.max_gathered_bytes)) {
      add_unit(std::span(seats_).subspan(begin, end - begin)).name =
          name_of_unit(std::span(weights).subspan(begin, end - begin));
      begin = end;
    }
    open_window();
    if (mapped_.readable.defined() && team_.size() > 1 &&
        std::ranges::all_of(seats_, &Seat::filled)) {
      team_.agree("the filling of shared memory", 0);  // Each page is placed by its owner.
      mapped_.populate();
    }
    for (size_t index = 0; index < ties_.size(); ++index) {
      const at::Tensor& tensor = manifest_.parameters[index].tensor;
      const at::Tensor& owner = manifest_.parameters[ties_[index]].tensor;
      if (!same_storage(tensor, owner)) {
        rebind(tensor, owner.as_strided(tensor.sizes(), tensor.strides()));
      }
      ShardedStorage::of(tensor)->shard().tied |= ties_[index] != index;
      if (at::Tensor& grad = tensor.mutable_grad(); grad.defined() && grad.device() != device_) {
        grad = grad.is_meta() ? at::Tensor() : grad.to(device_);
      }
      team_.parameters().add(tensor);
    }
    return obstacle;
  }

 private:
  // The first of each set of tied parameters has one.
  struct Seat {
    const NamedTensor* named;
    ChunkLayout layout;
    bool filled = true;
    c10::ScalarType room{};
  };

  void find_seats() {
    std::vector<uint8_t> on_meta;
    for (size_t index = 0; index < ties_.size(); ++index) {
      const NamedTensor& named = manifest_.parameters[index];
      if (ties_[index] != index) {
        continue;
      }
      const Seat& seat = seats_.emplace_back(Seat{&named, layout_of(named, team_.size())});
      on_meta.push_back(static_cast<uint8_t>(named.tensor.is_meta()));
      if (const ShardedStorage* storage = ShardedStorage::of(named.tensor)) {
        const Shard& shard = storage->shard();
        if (!shard.layout.matches(seat.layout) || shard.device != device_ ||
            shard.offloaded != offloads_) {
          unshard_in_place(named.tensor);
        }
      }
    }
    if (manifest_.device) {  // The first rank may have loaded what the others left on meta.
      team_.mesh().broadcast({reinterpret_cast<std::byte*>(on_meta.data()), std::ssize(on_meta)},
                             "for the first rank's values");
    }
    for (size_t index = 0; index < seats_.size(); ++index) {
      seats_[index].filled = on_meta[index] == 0;
    }
  }

  std::string choose_transport() {
    const Transport wish = manifest_.transport;
    const bool may_share = wish == Transport::kAuto || wish == Transport::kShm;
    int64_t bytes = 0;
    for (const Seat& seat : seats_) {
      bytes += gathered_size(seat.layout, seat.named->tensor.scalar_type(), device_);
    }
    std::string obstacle;
    if (team_.size() == 1 && !offloads_ && (may_share || team_.mesh().is_replicated())) {
      mapped_.readable = mapped_.writable = allocate_bytes(bytes, device_);
    } else if (device_.is_cpu() && may_share) {
      collectives_ = team_.transports().shared_collectives(obstacle);
      if (collectives_ != nullptr) {
        mapped_ = share_memory(team_.channel(), bytes);
        obstacle = mapped_.obstacle;
      }
      const std::string anywhere = wish == Transport::kShm ? team_.mesh().first_text(obstacle) : "";
      TORCH_CHECK_VALUE(anywhere.empty(), "lazyshard: transport='shm' cannot be used: ", anywhere,
                        ". Use 'c10d' or 'auto'.");
      collectives_ = mapped_ ? collectives_ : nullptr;
    }
    model_.counters->transport = collectives_ != nullptr ? "shm" : "c10d";
    if (collectives_ == nullptr) {
      collectives_ = &team_.transports().collectives(device_, wish);
    }
    if (team_.mesh().is_replicated()) {
      team_.transports().averager(offloads_ ? at::kCPU : device_);
    }
    return obstacle;
  }

  Unit& add_unit(std::span<const Seat> seats) {
    Unit& unit = *model_.units.emplace_back(std::make_unique<Unit>());
    unit.id = team_.next_unit_id();
    unit.collectives = collectives_;
    unit.counters = model_.counters;
    Parcel& parcel = unit.parcel;

    const int rank = team_.rank();
    std::vector<int64_t> chunk_bytes;
    std::vector<at::Tensor> whole;  // Undefined where it is sharded already.
    std::vector<Scattered> filled;
    for (const Seat& seat : seats) {
      const at::Tensor& tensor = seat.named->tensor;
      chunk_bytes.push_back(seat.layout.padded_length(rank) * tensor.element_size());
      whole.push_back(ShardedStorage::of(tensor) == nullptr ? as_dense(tensor) : at::Tensor());
      if (whole.back().defined() && seat.filled) {
        filled.push_back({whole.back(), seat.layout});
      }
    }
    const std::vector<int64_t> slab_offsets = packed_offsets(chunk_bytes);
    const bool is_mapped = mapped_.writable.defined();
    const at::Tensor memory =
        is_mapped ? mapped_.writable
                  : allocate_elements(slab_offsets.back(), at::kByte, device_, offloads_);
    const std::vector<at::Tensor> parts = scatter_from_first(team_.mesh(), filled);

    auto part = parts.begin();
    for (size_t index = 0; index < seats.size(); ++index) {
      const auto& [named, layout, is_filled, room] = seats[index];
      const at::Tensor& tensor = named->tensor;
      const int64_t offset =
          is_mapped ? mapped_used_ + parcel.bytes + layout.place(rank) * chunk_bytes[index]
                    : slab_offsets[index];
      const at::Tensor chunk =
          memory.narrow(0, offset, chunk_bytes[index]).view(tensor.scalar_type());
      const at::Tensor home = chunk.narrow(0, 0, layout.length(rank));
      if (const at::Tensor& dense = whole[index]; dense.defined()) {
        auto shard = std::make_shared<Shard>(
            named->name, layout, is_filled ? home.copy_(*part++) : home, device_, model_.counters);
        shard->unfilled = shard->starting = !is_filled && layout.numel() > 0;
        rebind(tensor, team_.create(std::move(shard), dense.sizes(), dense.strides(), "shard()"));
      }
      const ShardPtr& shard = ShardedStorage::of(tensor)->shared_shard();
      team_.ledger().move_home(*shard, home);
      shard->counters = model_.counters;
      shard->unit = &unit;
      shard->seat = index;
      shard->reduced_as = tensor.is_floating_point()
                              ? manifest_.reduced_as.value_or(named->used_as.value_or(shard->dtype))
                              : shard->dtype;
      parcel.members.push_back({shard, parcel.bytes, room, chunk, chunk});
      parcel.bytes += gathered_size(layout, room, device_);
    }
    if (is_mapped) {
      unit.mapping = mapped_.readable.narrow(0, mapped_used_, parcel.bytes);
      mapped_used_ += parcel.bytes;
    }
    return unit;
  }

  void open_window() {
    int64_t total = 0;
    std::array<int64_t, 2> largest{};
    for (const auto& unit : model_.units) {
      total += unit->parcel.bytes;
      largest[0] = std::max(largest[0], unit->parcel.bytes);
      std::ranges::sort(largest);
    }
    const int64_t alignment = alignment_on(device_);
    const int64_t wish = manifest_.max_gathered_bytes.value_or(
        manifest_.keep_gathered ? total : largest[0] + largest[1]);
    const int64_t capacity = std::min(wish, total) / alignment * alignment;
    model_.window = std::make_unique<Window>(
        capacity, device_,
        [collectives = collectives_](int64_t size) { return collectives->allocate(size); });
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
  const bool offloads_;
  std::vector<Seat> seats_;
  Collectives* collectives_ = nullptr;
  SharedMemory mapped_;  // A rank that has no peers shares it with nobody.
  int64_t mapped_used_ = 0;
};

}  // namespace

std::string build_model(Team& team, const Manifest& manifest, Model& model) {
  return ModelBuilder(team, manifest, model).build();
}

}  // namespace lazyshard

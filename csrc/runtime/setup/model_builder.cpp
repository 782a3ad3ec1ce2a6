#include "csrc/runtime/setup/model_builder.h"

#include <numeric>

#include "csrc/runtime/runtime.h"
#include "csrc/runtime/setup/partition.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/bucket_sizes.h"
#include "csrc/transport/scatter.h"

namespace lazyshard {
namespace {

class ModelBuilder {
 public:
  ModelBuilder(ShardingContext& context, const ModelSpec& spec, Model& model)
      : context_(context),
        runtime_(context.runtime()),
        spec_(spec),
        model_(model),
        ties_(find_ties(spec.parameters)),
        device_(spec.target_device()),
        offloads_(spec.offload && !device_.is_cpu()) {}

  std::string build() {
    find_members();
    const Homes::Request request = request_for_homes();
    auto [transport, homes, fallback] = runtime_.transports.choose(spec_.transport, request);
    std::vector<Weight> weights;
    for (Member& member : members_) {
      const NamedTensor& named = *member.named;
      member.gather_dtype = homes.has_views() ? named.tensor.scalar_type() : gather_dtype_of(named);
      weights.push_back({named.name.substr(1, named.name.size() - 2),
                         gathered_size(member.layout, member.gather_dtype, device_)});
    }
    const std::vector<size_t> ends = partition(weights, spec_.max_gathered_bytes);
    runtime_.transports.prepare(*transport, request, demand_of(ends));
    size_t begin = 0;
    for (const size_t end : ends) {
      Unit& unit = *model_.units.emplace_back(std::make_unique<Unit>());
      unit.id = runtime_.unit_count++;
      unit.name = name_of_unit(std::span(weights).subspan(begin, end - begin));
      unit.transport = transport;
      unit.counters = model_.counters;
      fill(unit, std::span(members_).subspan(begin, end - begin), homes);
      begin = end;
    }
    make_cache();
    if (homes.prefault && std::ranges::all_of(members_, &Member::has_values)) {
      runtime_.fences.agree("the filling of shared memory", 0);  // Each owner places its own pages.
      homes.prefault();
    }
    register_parameters();
    return fallback;
  }

 private:
  // The first of each set of tied parameters is one.
  struct Member {
    const NamedTensor* named;
    ChunkLayout layout;
    bool has_values = true;
    c10::ScalarType gather_dtype{};
  };

  void find_members() {
    std::vector<uint8_t> on_meta;
    for (size_t index = 0; index < ties_.size(); ++index) {
      const NamedTensor& named = spec_.parameters[index];
      if (ties_[index] != index) {
        continue;
      }
      members_.push_back({&named, layout_of(named, context_.size())});
      on_meta.push_back(static_cast<uint8_t>(named.tensor.is_meta()));
      if (const ShardedStorage* storage = ShardedStorage::of(named.tensor)) {
        const ShardMeta& meta = storage->meta();
        const bool moves = meta.device != device_ || meta.offloaded != offloads_;
        if (!meta.layout.matches(members_.back().layout) || (moves && storage->is_private())) {
          unshard_in_place(named.tensor);
        } else if (moves) {
          move_shards(named.tensor);
        }
      }
    }
    if (spec_.device) {  // The first rank may have loaded what the others left on meta.
      runtime_.mesh.broadcast({reinterpret_cast<std::byte*>(on_meta.data()), std::ssize(on_meta)},
                              "for the first rank's values");
    }
    for (size_t index = 0; index < members_.size(); ++index) {
      members_[index].has_values = on_meta[index] == 0;
    }
  }

  // Each rank moves its own part, since the whole model may not fit there.
  void move_shards(const at::Tensor& tensor) {
    const Shard& from = ShardedStorage::of(tensor)->shard();
    at::Tensor data = allocate_elements(from.data().numel(), from.dtype, device_, offloads_);
    auto shard = std::make_shared<Shard>(from.name, from.layout, data.copy_(from.data()), device_,
                                         model_.counters);
    shard->init.uninitialized = from.init.uninitialized.load();
    shard->init.starting = from.init.starting.load();
    rebind(tensor, context_.create(std::move(shard), tensor.sizes(), tensor.strides(), "shard()"));
  }

  Homes::Request request_for_homes() const {
    int64_t bytes = 0;
    for (const Member& member : members_) {
      bytes += gathered_size(member.layout, member.named->tensor.scalar_type(), device_);
    }
    return {context_.rank(), device_, offloads_, bytes};
  }

  c10::ScalarType reduce_dtype_of(const NamedTensor& named) const {
    const c10::ScalarType own = named.tensor.scalar_type();
    return named.tensor.is_floating_point()
               ? spec_.reduce_dtype.value_or(named.param_dtype.value_or(own))
               : own;
  }

  // `ends` are those of the units. The typical one is the median by bytes, and so not an embedding.
  Transport::Demand demand_of(const std::vector<size_t>& ends) const {
    Transport::Demand demand{.reduce_dtype = at::kFloat};
    std::vector<int64_t> gradients;
    int64_t own_bytes = 0;
    auto member = members_.begin();
    for (const size_t end : ends) {
      int64_t gathered = 0;
      int64_t& reduced = gradients.emplace_back();
      for (; member != members_.begin() + static_cast<ptrdiff_t>(end); ++member) {
        const c10::ScalarType dtype = reduce_dtype_of(*member->named);
        gathered += gathered_size(member->layout, member->gather_dtype, device_);
        reduced += gathered_size(member->layout, dtype, device_);
        own_bytes += member->layout.chunk() * member->named->tensor.element_size();
        demand.reduce_dtype =
            dtype == at::kHalf || dtype == at::kBFloat16 ? dtype : demand.reduce_dtype;
      }
      demand.unit_bytes = std::max(demand.unit_bytes, gathered);
    }
    std::ranges::sort(gradients);
    std::vector<int64_t> sums(gradients.size());
    std::partial_sum(gradients.begin(), gradients.end(), sums.begin());
    demand.block_bytes = gradients[std::ranges::lower_bound(sums, sums.back() / 2) - sums.begin()];
    demand.bucket_bytes = range_bytes(own_bytes) * context_.size();
    return demand;
  }

  // Moves each member into its home. One that is not sharded yet starts from the first rank's
  // values.
  void fill(Unit& unit, std::span<const Member> members, Homes& homes) {
    std::vector<Homes::Member> shapes;
    std::vector<at::Tensor> whole;  // Undefined where it is sharded already.
    for (const Member& member : members) {
      const at::Tensor& tensor = member.named->tensor;
      shapes.push_back({&member.layout, tensor.scalar_type(), member.gather_dtype});
      whole.push_back(ShardedStorage::of(tensor) == nullptr ? as_dense(tensor) : at::Tensor());
    }
    const Homes::OfUnit taken = homes.take(shapes);
    const std::vector<Home>& places = taken.homes;
    unit.layout.view = taken.view;
    const auto home_of = [&](size_t index) {
      return places[index].chunk.narrow(0, 0, members[index].layout.length(context_.rank()));
    };
    std::vector<Scattered> with_values;
    std::vector<at::Tensor> their_homes;
    for (size_t index = 0; index < members.size(); ++index) {
      if (whole[index].defined() && members[index].has_values) {
        with_values.push_back({whole[index], members[index].layout});
        their_homes.push_back(home_of(index));
      }
    }
    fill_from_first(runtime_.mesh, runtime_.transports, *unit.transport, with_values, their_homes);

    for (size_t index = 0; index < members.size(); ++index) {
      const auto& [named, layout, has_values, gather_dtype] = members[index];
      const at::Tensor& tensor = named->tensor;
      const at::Tensor home = home_of(index);
      if (const at::Tensor& dense = whole[index]; dense.defined()) {
        auto shard = std::make_shared<Shard>(named->name, layout, home, device_, model_.counters);
        shard->init.uninitialized = shard->init.starting = !has_values && layout.numel() > 0;
        rebind(tensor,
               context_.create(std::move(shard), dense.sizes(), dense.strides(), "shard()"));
      }
      Shard& shard = *unit.shards.emplace_back(ShardedStorage::of(tensor)->shared_shard());
      runtime_.store.move_home(shard, home);
      shard.counters = model_.counters;
      shard.gather.unit = &unit;
      shard.gather.index = index;
      if (tensor.dim() == 3 && shard.whole_bytes() >= 16 * RowUse::kSmallest) {
        shard.gather.rows.expect_rows();
      }
      shard.gather.param_dtype = named->param_dtype;
      shard.grad.reduce_dtype = reduce_dtype_of(*named);
      unit.layout.members.push_back({&shard, unit.layout.bytes, gather_dtype, places[index]});
      unit.layout.bytes += gathered_size(layout, gather_dtype, device_);
    }
  }

  void make_cache() {
    int64_t total = 0;
    std::array<int64_t, 2> largest{};
    for (const auto& unit : model_.units) {
      total += unit->layout.bytes;
      largest[0] = std::max(largest[0], unit->layout.bytes);
      std::ranges::sort(largest);
    }
    const int64_t alignment = alignment_on(device_);
    const int64_t wish =
        spec_.max_gathered_bytes.value_or(spec_.keep_gathered ? total : largest[0] + largest[1]);
    const int64_t capacity = std::min(wish, total) / alignment * alignment;
    model_.cache = std::make_unique<GatherCache>(capacity, device_);
    model_.counters->window_bytes = capacity;
    Unit* previous = nullptr;
    for (const auto& unit : model_.units) {
      unit->cache = model_.cache.get();
      unit->successor[static_cast<size_t>(Phase::kBackward)] = previous;
      if (previous != nullptr) {
        previous->successor[static_cast<size_t>(Phase::kForward)] = unit.get();
      }
      previous = unit.get();
    }
  }

  void register_parameters() {
    for (size_t index = 0; index < ties_.size(); ++index) {
      const at::Tensor& tensor = spec_.parameters[index].tensor;
      const at::Tensor& owner = spec_.parameters[ties_[index]].tensor;
      if (!same_storage(tensor, owner)) {
        rebind(tensor, owner.as_strided(tensor.sizes(), tensor.strides()));
      }
      ShardedStorage::of(tensor)->shard().grad.tied |= ties_[index] != index;
      if (at::Tensor& grad = tensor.mutable_grad(); grad.defined() && grad.device() != device_) {
        grad = grad.is_meta() ? at::Tensor() : grad.to(device_);
      }
      runtime_.parameters.add(tensor);
    }
  }

  ShardingContext& context_;
  Runtime& runtime_;
  const ModelSpec& spec_;
  Model& model_;
  const std::vector<size_t> ties_;
  const c10::Device device_;
  const bool offloads_;
  std::vector<Member> members_;
};

}  // namespace

std::string build_model(ShardingContext& context, const ModelSpec& spec, Model& model) {
  return ModelBuilder(context, spec, model).build();
}

}  // namespace lazyshard

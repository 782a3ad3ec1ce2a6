#include "csrc/runtime/setup/model_builder.h"

#include "csrc/runtime/runtime.h"
#include "csrc/runtime/setup/partition.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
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
    auto [transport, homes, fallback] = choose_transport();
    std::vector<Weight> weights;
    for (Member& member : members_) {
      const NamedTensor& named = *member.named;
      member.gather_dtype = homes.has_views() ? named.tensor.scalar_type() : gather_dtype_of(named);
      weights.push_back({named.name.substr(1, named.name.size() - 2),
                         gathered_size(member.layout, member.gather_dtype, device_)});
    }
    size_t begin = 0;
    for (const size_t end : partition(weights, spec_.max_gathered_bytes)) {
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
        if (!meta.layout.matches(members_.back().layout) || meta.device != device_ ||
            meta.offloaded != offloads_) {
          unshard_in_place(named.tensor);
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

  TransportFactory::Choice choose_transport() {
    int64_t bytes = 0;
    for (const Member& member : members_) {
      bytes += gathered_size(member.layout, member.named->tensor.scalar_type(), device_);
    }
    auto choice =
        runtime_.transports.choose(spec_.transport, {context_.rank(), device_, offloads_, bytes});
    if (runtime_.mesh.is_replicated()) {
      runtime_.transports.averager(offloads_ ? at::kCPU : device_);
    }
    return choice;
  }

  // Moves each member into its home. One that is not sharded yet starts from the first rank's
  // values.
  void fill(Unit& unit, std::span<const Member> members, Homes& homes) {
    std::vector<Homes::Member> shapes;
    std::vector<at::Tensor> whole;  // Undefined where it is sharded already.
    std::vector<Scattered> with_values;
    for (const Member& member : members) {
      const at::Tensor& tensor = member.named->tensor;
      shapes.push_back({&member.layout, tensor.scalar_type()});
      whole.push_back(ShardedStorage::of(tensor) == nullptr ? as_dense(tensor) : at::Tensor());
      if (whole.back().defined() && member.has_values) {
        with_values.push_back({whole.back(), member.layout});
      }
    }
    const auto [chunks, view] = homes.take(shapes);
    unit.layout.view = view;
    const std::vector<at::Tensor> parts = scatter_from_first(runtime_.mesh, with_values);

    auto part = parts.begin();
    for (size_t index = 0; index < members.size(); ++index) {
      const auto& [named, layout, has_values, gather_dtype] = members[index];
      const at::Tensor& tensor = named->tensor;
      const at::Tensor home = chunks[index].narrow(0, 0, layout.length(context_.rank()));
      if (const at::Tensor& dense = whole[index]; dense.defined()) {
        auto shard = std::make_shared<Shard>(
            named->name, layout, has_values ? home.copy_(*part++) : home, device_, model_.counters);
        shard->init.uninitialized = shard->init.starting = !has_values && layout.numel() > 0;
        rebind(tensor,
               context_.create(std::move(shard), dense.sizes(), dense.strides(), "shard()"));
      }
      Shard& shard = *unit.shards.emplace_back(ShardedStorage::of(tensor)->shared_shard());
      runtime_.store.move_home(shard, home);
      shard.counters = model_.counters;
      shard.gather.unit = &unit;
      shard.gather.index = index;
      shard.gather.param_dtype = named->param_dtype;
      shard.grad.reduce_dtype =
          tensor.is_floating_point()
              ? spec_.reduce_dtype.value_or(named->param_dtype.value_or(shard.dtype))
              : shard.dtype;
      unit.layout.members.push_back(
          {&shard, unit.layout.bytes, gather_dtype, chunks[index], chunks[index]});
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

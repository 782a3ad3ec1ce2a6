#include "csrc/runtime/setup/native_models.h"

#include <c10/util/Logging.h>

#include <list>

#include "csrc/runtime/reduce/parameters.h"
#include "csrc/runtime/tensors.h"

namespace lazyshard {
namespace {

struct NativeModel {
  std::weak_ptr<ShardingContext> context;
  int64_t id;
  Options options;
  std::vector<std::pair<std::string, Parameters::Entry>> parameters;
};

// The parameters of all those models, with their `param_dtype`s, for any thread to look up. The
// models' weak references keep the addresses from being reused.
struct NativeParameters {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, NativeParameter> by_tensor;
};

NativeParameters& native_parameters() {
  static auto* parameters = new NativeParameters();
  return *parameters;
}

// For the writer's thread.
std::list<NativeModel>& native_models() {
  static auto* models = new std::list<NativeModel>();  // Never destroyed, as the contexts are not.
  return *models;
}

void forget(c10::ArrayRef<at::Tensor> parameters) {
  std::unordered_set<const c10::TensorImpl*> gone;
  std::ranges::transform(parameters, std::inserter(gone, gone.end()),
                         &at::Tensor::unsafeGetTensorImpl);
  std::erase_if(native_models(), [&](NativeModel& model) {
    std::erase_if(model.parameters, [&](const auto& named) {
      return named.second.expired() || gone.contains(named.second.lock().get());
    });
    return model.parameters.empty();
  });
}

void index_parameters() {
  std::unordered_map<const c10::TensorImpl*, NativeParameter> by_tensor;
  for (const NativeModel& model : native_models()) {
    for (const auto& [name, entry] : model.parameters) {
      by_tensor.emplace(entry.lock().get(), NativeParameter{name, model.options.param_dtype});
    }
  }
  const std::lock_guard lock(native_parameters().mutex);
  native_parameters().by_tensor = std::move(by_tensor);
}

}  // namespace

void shard_natively(const Group& group, ModelSpec tensors, const Options& options) {
  const Groups groups(MeshDimension{group}, MeshDimension{options.replicate_group});
  agree_on_options(groups, options.device.value_or(tensors.target_device()), options);
  NativeModel model{.options = options};
  std::vector<at::Tensor> parameters;
  for (const NamedTensor& named : tensors.parameters) {
    model.parameters.emplace_back(named.name, named.tensor.getIntrusivePtr());
    parameters.push_back(named.tensor);
  }
  const ShardResult result = shard_model(groups, std::move(tensors), options);
  if (!result.fallback.empty()) {
    LOG(INFO) << "lazyshard: using the c10d transport, since " << result.fallback;
  }
  forget(parameters);
  model.context = result.context;
  model.id = result.model;
  model.options.replicate_group.reset();
  model.options.device.reset();  // The program may have moved it since.
  native_models().push_back(std::move(model));
  index_parameters();
}

void unshard_natively(c10::ArrayRef<at::Tensor> parameters) {
  std::ranges::for_each(parameters, unshard_in_place);
  forget(parameters);
  index_parameters();
}

std::optional<NativeParameter> find_native_parameter(const at::Tensor& tensor) {
  NativeParameters& all = native_parameters();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_tensor.find(tensor.unsafeGetTensorImpl());
  return found != all.by_tensor.end() ? std::optional(found->second) : std::nullopt;
}

void regroup_native_models() {
  for (const NativeModel& model : native_models()) {
    ModelSpec tensors;
    std::vector<at::Tensor> alive;
    for (const auto& [name, entry] : model.parameters) {
      if (const at::Tensor tensor(entry.lock()); tensor.defined() && !tensor.is_meta()) {
        tensors.parameters.push_back({name, alive.emplace_back(tensor)});
      }
    }
    if (const auto context = model.context.lock(); context && needs_regrouping(alive)) {
      shard_model(*context, std::move(tensors), model.options, model.id);
    }
  }
}

}  // namespace lazyshard

#include "dispatch/rule.h"

#include <set>

#include "dispatch/handlers/handlers.h"

namespace lazyshard {
namespace {

using OpNames = std::initializer_list<std::string_view>;

// The exceptions to what schemas and tags say. Names are aten's, without overloads.
const OpNames kUnmarkedViews = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"};
const OpNames kCopyingViews = {"_nested_view_from_buffer", "_nested_view_from_jagged"};
const OpNames kFilledLike = {"empty_like", "zeros_like", "ones_like", "full_like"};
const OpNames kShapeOnly = {"rand_like",
                            "randn_like",
                            "new_empty",
                            "new_empty_strided",
                            "new_zeros",
                            "new_ones",
                            "new_full",
                            "is_same_size",
                            "_has_same_storage_numel",
                            "_new_zeros_with_same_feature_meta",
                            "_assert_tensor_metadata",
                            "is_set_to"};
const OpNames kUnmarkedPointwise = {"copy",           "fill",
                                    "zero",           "floor_divide",
                                    "hardswish",      "_amp_foreach_non_finite_check_and_unscale",
                                    "_fused_adam",    "_fused_adamw",
                                    "_fused_adagrad", "_fused_sgd"};
const OpNames kMismarkedPointwise = {"equal"};
const OpNames kRandomFills = {"uniform_", "normal_",    "random_",    "exponential_",
                              "cauchy_",  "geometric_", "log_normal_"};
const OpNames kFills = {"copy", "fill", "zero", "bernoulli"};
const OpNames kNotElementwise = {"state_steps", "value"};
const OpNames kEarlyReaders = {"aten::max_pool1d", "aten::quantile", "aten::nanquantile"};

constexpr std::array<std::pair<std::string_view, Reduction>, 6> kReductions{
    {{"linalg_vector_norm", Reduction::kNorm},
     {"_foreach_norm", Reduction::kNorm},
     {"sum", Reduction::kSum},
     {"mean", Reduction::kMean},
     {"max", Reduction::kMax},
     {"min", Reduction::kMin}}};

constexpr std::array<std::pair<std::string_view, Lookup>, 6> kLookups{
    {{"embedding", {0, 1, Lookup::By::kIndices}},
     {"_embedding_bag", {0, 1, Lookup::By::kIndices}},
     {"_embedding_bag_forward_only", {0, 1, Lookup::By::kIndices}},
     {"index_select", {0, 2, Lookup::By::kIndices}},
     {"index", {0, 1, Lookup::By::kIndices}},
     {"_grouped_mm", {1, 2, Lookup::By::kGroupEnds}}}};

// These write their first argument and do not say so. The other c10d ops only read.
bool c10d_writes_first(std::string_view name) {
  return name.ends_with('_') && name != "monitored_barrier_";
}

// Batch norms update their running statistics and do not say so.
bool updates_statistics(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  return has("batch_norm") && !has("backward") && !has("_no_") && !has("functional");
}

bool listed(OpNames names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string_view lasting(std::string text) {
  static std::mutex mutex;
  static auto* texts = new std::set<std::string>();
  const std::lock_guard lock(mutex);
  return *texts->insert(std::move(text)).first;
}

// "add" of add_ and _foreach_add_.
std::string_view stem_of(std::string_view name) {
  constexpr std::string_view kForeach = "_foreach_";
  name.remove_prefix(name.starts_with(kForeach) ? kForeach.size() : 0);
  name.remove_suffix(name.ends_with('_') && !name.ends_with("__") ? 1 : 0);
  return name;
}

// Some overloads and in-place forms lack the tag, so one tagged form speaks for all.
bool is_pointwise(std::string_view stem) {
  static const auto* tagged = [] {
    auto* stems = new std::set<std::string, std::less<>>();
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->hasTag(at::Tag::pointwise) &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        stems->emplace(stem_of(std::string_view(name.name).substr(std::size("aten:"))));
      }
    }
    return stems;
  }();
  return listed(kUnmarkedPointwise, stem) ||
         (tagged->contains(stem) && !listed(kMismarkedPointwise, stem));
}

int list_depth_of_tensors(const c10::TypePtr& type) {  // -1 if it holds none.
  int depth = 0;
  c10::TypePtr inner = type;
  while (inner->kind() == c10::TypeKind::ListType || inner->kind() == c10::TypeKind::OptionalType) {
    depth += inner->kind() == c10::TypeKind::ListType ? 1 : 0;
    inner = inner->containedType(0);
  }
  return inner->kind() == c10::TypeKind::TensorType ? depth : -1;
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

Kind aten_kind(const c10::OperatorHandle& op, std::string_view name, bool has_out) {
  const auto& arguments = op.schema().arguments();
  if (name == "set_") {
    return Kind::kSet;
  }
  if (name == "record_stream") {
    return Kind::kRecordStream;
  }
  if (name == "resize_" || name == "resize_as_") {
    return Kind::kResize;
  }
  const bool aliases =
      !arguments.empty() && arguments[0].alias_info() != nullptr && !is_written(arguments[0]);
  if (op.hasTag(at::Tag::inplace_view) || (!has_out && (aliases || listed(kUnmarkedViews, name)))) {
    return listed(kCopyingViews, name) ? Kind::kCommunication : Kind::kView;
  }
  if (!has_out && (listed(kFilledLike, name) || listed(kShapeOnly, name))) {
    return Kind::kMetadata;
  }
  if (!has_out && (name == "cat" || name == "stack")) {
    return Kind::kConcatenation;
  }
  if (name == "_to_copy") {
    return Kind::kCast;
  }
  return is_pointwise(stem_of(name)) ? Kind::kPointwise : Kind::kOther;
}

Handler handler_for(Kind kind) {
  using enum Handler::Casts;
  switch (kind) {
    case Kind::kView:
      return {run_view, kLeftLazy, /*uses_values=*/false};
    case Kind::kMetadata:
      return {run_metadata, kLeftLazy, /*uses_values=*/false};
    case Kind::kRecordStream:
      return {run_record_stream, kLeftLazy, /*uses_values=*/false};
    case Kind::kSet:
      return {run_set, kMadePlain, /*uses_values=*/false};
    case Kind::kResize:
      return {run_resize, kPinned, /*uses_values=*/false};
    case Kind::kCommunication:
      return {run_communication, kMadePlain};
    case Kind::kPointwise:
      return {run_pointwise};
    case Kind::kCast:
      return {run_cast};
    case Kind::kReduction:
      return {run_reduction};
    case Kind::kConcatenation:
      return {run_concatenation};
    case Kind::kOther:
      break;
  }
  return {run_gathered};
}

}  // namespace

Rule::Rule(const c10::OperatorHandle& op)
    : op(op), name(lasting(op.schema().name())), schema(&op.schema()) {
  const std::string_view space = name.substr(0, name.find("::"));
  const std::string_view base = name.substr(space.size() + 2);
  const auto& arguments = schema->arguments();
  is_aten = space == "aten";
  if (is_aten) {
    const bool has_out = std::ranges::any_of(arguments, &c10::Argument::is_out);
    kind = aten_kind(op, base, has_out);
    per_item = base.starts_with("_foreach_") ||
               (kind == Kind::kPointwise && list_depth_of_tensors(arguments[0].type()) == 1);
    ignores_input = listed(kRandomFills, base) || listed(kFilledLike, base);
    overwrites = has_out || listed(kRandomFills, base) || listed(kFills, stem_of(base));
    zeroes = base == "zero_" || base == "_foreach_zero_";
    overflow_flag = base.starts_with("_amp_foreach") ? find("found_inf") : std::nullopt;
    writes_only_if = updates_statistics(base) ? find("training") : std::nullopt;
    const auto* known =
        std::ranges::find(kReductions, base, &std::pair<std::string_view, Reduction>::first);
    if (known != kReductions.end() && !has_out && schema->returns().size() == 1) {
      kind = Kind::kReduction;
      reduction = known->second;
    }
    may_read_rows = !find("storage_offset") && (kind == Kind::kOther || kind == Kind::kPointwise ||
                                                kind == Kind::kCast || kind == Kind::kReduction);
    const auto* entry =
        std::ranges::find(kLookups, base, &std::pair<std::string_view, Lookup>::first);
    if (entry != kLookups.end() && !has_out) {
      lookup = entry->second;
    }
  } else if (space == "c10d" || space.starts_with("_c10d_functional")) {
    kind = Kind::kCommunication;
  }
  handler = handler_for(kind);

  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& argument = arguments[index];
    const int depth = list_depth_of_tensors(argument.type());
    if (depth < 0) {
      continue;
    }
    const bool written =
        is_written(argument) || (space == "c10d" && index == 0 && c10d_writes_first(base)) ||
        (is_aten && updates_statistics(base) && argument.name().starts_with("running_"));
    const bool is_scalar = listed(kNotElementwise, argument.name());
    tensors.push_back({index, written, depth == (per_item ? 1 : 0) && !is_scalar});
  }
}

std::optional<size_t> Rule::find(std::string_view argument) const {
  const std::optional<int> index = schema->argumentIndexWithName(argument);
  return index ? std::optional<size_t>(*index) : std::nullopt;
}

bool reads_before_dispatch(const c10::OperatorHandle& op) {
  return listed(kEarlyReaders, op.schema().name()) && !op.schema().is_mutable();
}

}  // namespace lazyshard

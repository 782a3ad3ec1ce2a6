#include "dispatch/registration.h"

#include <torch/library.h>

#include <unordered_set>

#include "dispatch/casts.h"
#include "dispatch/counting.h"
#include "dispatch/lookup_backward.h"
#include "dispatch/run.h"
#include "dispatch/whole_tensors.h"

// A fallback on the key is not enough. A CompositeExplicitAutograd kernel beats it, so each op gets
// a kernel of its own; and sparse, nested and mkldnn kernels rank above the key, so they are
// wrapped. CompositeImplicitAutograd ops get nothing: they decompose, and a kernel on this key
// would make their AutogradOther entry ambiguous. The few that also have a derivative and a kernel
// for some device, such as RMSNorm's on CUDA, do get one, or they would decompose on that device
// too.

namespace lazyshard {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;

constexpr std::array kKeysAbove{DispatchKey::SparseCPU,       DispatchKey::SparseCUDA,
                                DispatchKey::SparseXPU,       DispatchKey::SparsePrivateUse1,
                                DispatchKey::SparseCsrCPU,    DispatchKey::SparseCsrCUDA,
                                DispatchKey::SparseCsrXPU,    DispatchKey::SparseCsrPrivateUse1,
                                DispatchKey::NestedTensorCPU, DispatchKey::NestedTensorCUDA,
                                DispatchKey::NestedTensorXPU, DispatchKey::NestedTensorPrivateUse1,
                                DispatchKey::MkldnnCPU};

// A kernel on one of these shows what kind of op it is.
constexpr std::array kDecidingKeys{DispatchKey::CompositeImplicitAutograd,
                                   DispatchKey::CompositeExplicitAutograd,
                                   DispatchKey::CompositeExplicitAutogradNonFunctional,
                                   DispatchKey::CPU,
                                   DispatchKey::CUDA,
                                   DispatchKey::XPU,
                                   DispatchKey::PrivateUse1,
                                   DispatchKey::QuantizedCPU};

constexpr std::array kDeviceKeys{DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::XPU,
                                 DispatchKey::PrivateUse1};

// Set when an op is defined. The dispatcher says so under its lock, so the work has to wait.
std::atomic<bool> ops_changed = false;

void run_on_key(const Rule& rule, const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
  const auto kernel = [&](Stack& arguments) {
    // An aten kernel touches only its operands, which are pinned. A custom op may use other
    // tensors.
    const c10::impl::ExcludeDispatchKeyGuard below(rule.is_aten ? DispatchKeySet(kShardedKey)
                                                                : DispatchKeySet());
    op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kShardedKey), &arguments);
  };
  run_sharded(Call(rule, stack, kernel));
}

void fallback(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  run_on_key(Rule(op), op, keys, *stack);
}

class KeyKernel final : public c10::OperatorKernel {
 public:
  explicit KeyKernel(const OperatorHandle& op) : rule_(op) {}

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    if (ops_changed.load(std::memory_order_relaxed)) {
      register_kernels();  // If this very op was defined anew, that destroys this object.
      fallback(op, keys, stack);
    } else {
      run_on_key(rule_, op, keys, *stack);
    }
  }

 private:
  Rule rule_;
};

// Stands in front of a kernel that runs before the key's turn comes.
class WrappingKernel final : public c10::OperatorKernel {
 public:
  WrappingKernel(const OperatorHandle& op, DispatchKey key, void (*run)(const Call&))
      : rule_(op),
        wrapped_(op.getComputedKernelForDispatchKey(key)),
        run_(run),
        is_autograd_(c10::isIncludedInAlias(key, DispatchKey::Autograd)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const auto kernel = [&](Stack& arguments) {
      wrapped_.callBoxed(op, is_autograd_ ? keys : keys.remove(kShardedKey), &arguments);
    };
    run_(Call(rule_, *stack, kernel));
  }

 private:
  Rule rule_;
  c10::SafeKernelFunction wrapped_;
  void (*run_)(const Call&);
  bool is_autograd_;  // Then the sharded key's turn is yet to come.
};

class SilentWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

class Registrar final {
 public:
  Registrar() {
    TORCH_CHECK(!dispatcher_.hasBackendFallbackForDispatchKey(kShardedKey),
                "lazyshard: another library has claimed the dispatch key ", kShardedKey,
                ". The two cannot run in one process.");
    lasting_.push_back(dispatcher_.registerFallback(
        kShardedKey, c10::KernelFunction::makeFromBoxedFunction<&fallback>(), "lazyshard"));
    lasting_.push_back(dispatcher_.addRegistrationListener(std::make_unique<Listener>(*this)));
  }

  void catch_up() {
    const std::lock_guard lock(mutex_);
    std::vector<c10::OperatorName> todo;
    {
      const std::lock_guard news_lock(news_mutex_);
      ops_changed = false;
      todo = std::exchange(news_, {});
    }
    // An op is defined before its kernels are.
    todo.insert(todo.end(), undecided_.begin(), undecided_.end());
    undecided_.clear();
    SilentWarnings silent;  // Wrapping a kernel counts as overriding it.
    const c10::WarningUtils::WarningHandlerGuard guard(&silent);
    for (const c10::OperatorName& name : todo) {
      cover(name);
    }
  }

 private:
  class Listener final : public c10::OpRegistrationListener {
   public:
    explicit Listener(Registrar& registrar) : registrar_(registrar) {}
    void onOperatorRegistered(const OperatorHandle& op) override { note(op); }
    void onOperatorDeregistered(const OperatorHandle& op) override { note(op); }

   private:
    void note(const OperatorHandle& op) {
      const std::lock_guard lock(registrar_.news_mutex_);
      registrar_.news_.push_back(op.operator_name());
      ops_changed = true;
    }

    Registrar& registrar_;
  };

  void cover(const c10::OperatorName& name) {
    kernels_.erase(name);
    const std::optional<OperatorHandle> op = dispatcher_.findSchema(name);
    if (!op || name.name.starts_with("lazyshard::")) {
      return;
    }
    const auto add = [&](DispatchKey key, c10::KernelFunction kernel) {
      kernels_[name].push_back(dispatcher_.registerImpl(name, key, std::move(kernel), std::nullopt,
                                                        nullptr, "lazyshard"));
    };
    const auto wrap = [&](DispatchKey key, void (*run)(const Call&)) {
      add(key, c10::KernelFunction::makeFromBoxedFunctor(
                   std::make_unique<WrappingKernel>(*op, key, run)));
    };
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    const bool implicit = has(DispatchKey::CompositeImplicitAutograd);
    const Rule rule(*op);
    if (rule.tensors.empty()) {
      return;
    }
    if (!rule.is_aten && std::ranges::none_of(kDecidingKeys, has)) {
      undecided_.insert(name);
      return;
    }
    if (reads_before_dispatch(*op)) {
      const auto run = [](const Call& call) {
        const std::vector<Pin> casts = resolve_casts(call, /*may_keep=*/false);
        run_pinned(call);
      };
      wrap(DispatchKey::AutogradCPU, run);
      wrap(kShardedKey, run);
    }
    if (const LookupBackward run = lookup_backward(name.name)) {
      for (const DispatchKey key : kDeviceKeys) {
        wrap(c10::getAutogradKeyFromBackend(c10::toBackendComponent(key)), run);
      }
    }
    if (auto counting = counting_kernel(*op); counting && !has(kCountingKey)) {
      add(kCountingKey, std::move(*counting));
    }
    if (has(kShardedKey)) {  // Its author knows better.
      return;
    }
    if (rule.kind == Kind::kView && !implicit) {
      add(kShardedKey, c10::KernelFunction::makeFallthrough());
    } else if (!implicit || (has(DispatchKey::Autograd) && std::ranges::any_of(kDeviceKeys, has))) {
      add(kShardedKey, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<KeyKernel>(*op)));
    }
    const bool mixes_operands =
        rule.tensors.size() > 1 || rule.find("tensors") || rule.find("layout");
    for (const DispatchKey key : kKeysAbove) {
      if (mixes_operands && rule.kind != Kind::kMetadata && has(key)) {
        wrap(key, run_above_key);
      }
    }
  }

  c10::Dispatcher& dispatcher_ = c10::Dispatcher::singleton();
  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, std::vector<c10::RegistrationHandleRAII>> kernels_;
  std::unordered_set<c10::OperatorName> undecided_;  // The fallback serves them meanwhile.
  std::mutex news_mutex_;
  std::vector<c10::OperatorName> news_;
  std::vector<c10::RegistrationHandleRAII> lasting_;
};

}  // namespace

void register_kernels() {
  static auto* registrar = new Registrar();  // Never destroyed: the dispatcher may go first.
  registrar->catch_up();
}

}  // namespace lazyshard

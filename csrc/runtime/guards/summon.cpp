#include "csrc/runtime/guards/summon.h"

#include <c10/core/GradMode.h>

#include <sstream>

#include "csrc/runtime/registry.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/scopes.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

std::atomic<int> entered_summons = 0;

uint32_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

at::Tensor bits_of(const at::Tensor& tensor) {
  return tensor.contiguous().view(-1).view(at::kByte);
}

}  // namespace

Summon::Swap::Swap(std::string name, const at::Tensor& tensor)
    : name(std::move(name)),
      tensor(tensor),
      original(tensor.variable_data()),
      value(original),
      version(version_of(tensor)) {}

bool Summon::Swap::is_reshaped() const {
  return value.sizes() != original.sizes() || value.dtype() != original.dtype();
}

// Raw pointers and `.data` leave no trace but the values.
bool Summon::Swap::is_edited() const {
  if (!swapped || is_reshaped() || is_tie) {
    return swapped && is_reshaped();
  }
  return version_of(tensor) != version ||
         !bits_of(whole_copy(original).to(value.device())).equal(bits_of(value));
}

void Summon::Swap::write_back() const {
  const at::Tensor moved = value.to(original.device());
  if (!is_reshaped()) {
    original.copy_(moved);
  } else if (ShardedStorage::of(tensor) != nullptr) {
    assign_data(tensor, moved);
  } else {
    tensor.set_data(moved);
  }
}

Summon::Summon(const std::vector<at::Tensor>& tensors, const std::vector<std::string>& names,
               SummonOptions options)
    : options_(options) {
  const auto name_of = [&](size_t index) {
    const ShardedStorage* storage = ShardedStorage::of(tensors[index]);
    if (index < names.size()) {
      return "'" + names[index] + "'";
    }
    return storage != nullptr ? storage->meta().name : c10::str("the tensor at ", index);
  };
  const auto add = [&](std::string name, const at::Tensor& tensor) {
    if (tensor.defined() && is_ordinary(tensor)) {
      swaps_.emplace_back(std::move(name), tensor);
    }
  };
  for (size_t index = 0; index < tensors.size(); ++index) {
    add(name_of(index), tensors[index]);
    const ShardedStorage* storage = ShardedStorage::of(tensors[index]);
    if (options.rank0_only && storage != nullptr && !first_only_) {
      first_only_ = storage->context().shared_from_this();
    }
  }
  if (options.with_grads) {
    for (size_t index = 0; index < tensors.size(); ++index) {
      grads_.emplace_back(tensors[index], tensors[index].grad());
      add("the gradient of " + name_of(index), tensors[index].grad());
    }
  }
}

void Summon::refuse_backward() {
  if (entered_summons > 0) {
    const auto contexts = working_contexts();
    TORCH_CHECK(false, "lazyshard: rank ", contexts.empty() ? 0 : contexts.front()->global_rank(),
                " called backward() inside summon_full_params, where gradients cannot be averaged. "
                "Call it outside, or use torch.autograd.grad.");
  }
}

void Summon::enter() {
  entered_ = true;
  ++entered_summons;
  if (first_only_ && !first_only_->runtime().mesh.is_first()) {
    return;
  }
  const c10::NoGradGuard no_grad;
  Copies copies;
  for (Swap& swap : swaps_) {
    if (ShardedStorage::of(swap.original) != nullptr || options_.offload_to_cpu ||
        !options_.writeback) {
      swap_in(swap, copies);
    }
  }
}

void Summon::swap_in(Swap& swap, Copies& copies) const {
  const at::Tensor& original = swap.original;
  at::Tensor& whole =
      copies[{original.storage().unsafeGetStorageImpl(), original.storage_offset()}];
  swap.is_tie = whole.defined() && whole.numel() == original.numel() && original.numel() > 0;
  if (!swap.is_tie) {
    whole = whole_copy(original).to(options_.offload_to_cpu ? at::kCPU : original.device());
    const ShardedStorage* storage = ShardedStorage::of(original);
    if (storage != nullptr && whole.device() == original.device()) {
      swap.counted.emplace(storage->counters(), static_cast<int64_t>(whole.nbytes()));
    }
  }
  swap_data(swap.tensor,
            swap.is_tie ? whole.as_strided(original.sizes(), original.strides()) : whole);
  swap.swapped = true;
}

void Summon::leave(bool completed) {
  if (!std::exchange(entered_, false)) {
    return;
  }
  --entered_summons;
  const c10::NoGradGuard no_grad;
  const bool keep = completed && options_.writeback;
  for (Swap& swap : swaps_) {
    if (swap.swapped) {
      swap.value = swap.tensor.variable_data();
      swap_data(swap.tensor, swap.original);
      swap.counted.reset();
      if (!keep && !swap.tensor.is_inference()) {
        c10::VariableVersion counter = swap.tensor.unsafeGetTensorImpl()->version_counter();
        counter.set_version(swap.version);
      }
    }
  }
  std::vector<Swap*> edited;
  for (Swap& swap : swaps_) {
    if (keep && swap.is_edited()) {
      edited.push_back(&swap);
    }
  }
  if (first_only_ && options_.writeback) {
    write_from_first(edited);
  }
  for (const Swap* swap : edited) {
    if (!first_only_ || ShardedStorage::of(swap->original) == nullptr) {
      swap->write_back();
    }
  }
  settle_gradients(keep && !first_only_);
}

// Collective. Only the first rank has had the tensors whole, so it tells the others which changed.
void Summon::write_from_first(const std::vector<Swap*>& edited) {
  std::string reshaped;
  std::string indices;
  for (const Swap* swap : edited) {
    if (swap->is_reshaped() && reshaped.empty()) {
      reshaped = "!" + swap->name;
    }
    if (ShardedStorage::of(swap->original) != nullptr) {
      indices += c10::str(swap - swaps_.data(), " ");
    }
  }
  const std::string verdict = first_text_at(*first_only_, "the end of summon_full_params",
                                            reshaped.empty() ? indices : reshaped);
  TORCH_CHECK(!verdict.starts_with('!'), "lazyshard: ", verdict.substr(1),
              " changed its shape or dtype under rank0_only, so no edit was kept. Make that change "
              "on every rank.");
  std::vector<at::Tensor> originals;
  std::ranges::transform(swaps_, std::back_inserter(originals), &Swap::original);
  enter_scope(kLoadTopic, originals);
  run_then_close(
      [&] {
        std::istringstream listed(verdict);
        for (size_t index = 0; listed >> index;) {
          lazyshard::write_from_first(swaps_.at(index).original, swaps_.at(index).value);
        }
      },
      leave_scope);
}

// A gradient that was assigned inside goes where the old one was.
void Summon::settle_gradients(bool keep_new) const {
  for (const auto& [parameter, before] : grads_) {
    at::Tensor& grad = parameter.mutable_grad();
    if (!keep_new) {
      grad = before;
    } else if (grad.defined() && !grad.is_same(before)) {
      const at::Tensor moved = grad.to(parameter.device());
      const bool fits = ShardedStorage::of(before) != nullptr && before.sizes() == moved.sizes();
      grad = fits ? before.copy_(moved) : moved;
    }
  }
}

}  // namespace lazyshard

#pragma once

#include <lazyshard/options.h>

#include <map>

#include "csrc/runtime/context.h"
#include "csrc/runtime/guards/guard.h"

namespace lazyshard {

// summon_full_params: each tensor holds a whole, plain copy of itself for a while.
class Summon final : public Guard {
 public:
  // `names` are for errors, and may be empty.
  Summon(const std::vector<at::Tensor>& tensors, const std::vector<std::string>& names,
         SummonOptions options);

  void enter() override;
  void leave(bool completed) override;

  // Throws if any is entered, since a backward could not average the gradients.
  static void refuse_backward();

 private:
  // One tensor, and what it is apart from this.
  struct Swap {
    Swap(std::string name, const at::Tensor& tensor);
    bool is_reshaped() const;
    bool is_edited() const;
    void write_back() const;

    std::string name;
    at::Tensor tensor;
    at::Tensor original;  // Writes to it leave the tensor's version alone.
    at::Tensor value;     // What the tensor held at the end.
    uint32_t version;
    bool swapped = false;
    bool is_tie = false;
    std::optional<GatheredBytes> counted;
  };
  using Copies = std::map<std::pair<const void*, int64_t>, at::Tensor>;

  void swap_in(Swap& swap, Copies& copies) const;
  void write_from_first(const std::vector<Swap*>& edited);
  void settle_gradients(bool keep_new) const;

  const SummonOptions options_;
  std::vector<Swap> swaps_;
  std::vector<std::pair<at::Tensor, at::Tensor>> grads_;  // Each parameter, and its `.grad` before.
  std::shared_ptr<ShardingContext> first_only_;           // Set under rank0_only.
  bool entered_ = false;
};

}  // namespace lazyshard

#pragma once

#include <torch/headeronly/version.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <numeric>

namespace lazyshard::compat {

// torch 2.14 gave these collectives the names used here, and forwards the old ones.

inline c10::intrusive_ptr<c10d::Work> all_gather_single(c10d::Backend& backend, at::Tensor& output,
                                                        at::Tensor& input) {
  return backend._allgather_base(output, input);
}

inline c10::intrusive_ptr<c10d::Work> all_gather_single_coalesced(c10d::Backend& backend,
                                                                  std::vector<at::Tensor>& outputs,
                                                                  std::vector<at::Tensor>& inputs) {
  return backend.allgather_into_tensor_coalesced(outputs, inputs);
}

inline c10::intrusive_ptr<c10d::Work> reduce_scatter_single(c10d::Backend& backend,
                                                            at::Tensor& output, at::Tensor& input) {
  return backend._reduce_scatter_base(output, input);
}

// Makes the wait for `work` throw `error`. Only a backend is meant to end its work, so the method
// is protected, but nothing else wakes the thread that waits.
inline void fail_work(c10d::Work& work, std::exception_ptr error) {
  struct Access : c10d::Work {
    static void finish_with(c10d::Work& work, std::exception_ptr error) {
      (work.*&Access::finish)(std::move(error));
    }
  };
  Access::finish_with(work, std::move(error));
}

// In torch 2.11 a backend's first collective adds it to a table of the flight recorder's with no
// lock, so two threads that each issue a first one can corrupt that.
constexpr bool kFirstCollectivesRace = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 11;

using OptionsPtr = c10::intrusive_ptr<c10d::Backend::Options>;

// Options::clone(), which came in torch 2.14. Null before that.
template <typename Options>
OptionsPtr virtual_clone(const Options& options) {
  if constexpr (requires { options.clone(); }) {
    return options.clone();
  } else {
    return {};
  }
}

// The same, but before torch 2.14 it still copies a `Known`, and options of the base type.
template <typename Known>
OptionsPtr clone_options(const c10d::Backend::Options& options) {
  using Base = c10d::Backend::Options;
  if (OptionsPtr copy = virtual_clone(options)) {
    return copy;
  }
  if (typeid(options) == typeid(Known)) {
    return c10::make_intrusive<Known>(static_cast<const Known&>(options));
  }
  return typeid(options) == typeid(Base) ? c10::make_intrusive<Base>(options) : OptionsPtr();
}

// Call before Backend::split(). A default group's backend does not list its ranks, and in older
// releases split() then reads past the list, unless that backend was the first of its kind.
inline void list_ranks(c10d::Backend& backend) {
  std::vector<uint64_t>& ranks = backend.getBackendOptions()->global_ranks_in_group;
  if (ranks.empty()) {
    ranks.resize(backend.getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
}

}  // namespace lazyshard::compat

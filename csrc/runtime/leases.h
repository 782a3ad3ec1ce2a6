#pragma once

#include <ATen/core/Tensor.h>

// What the package's saves need, by number. See Note [Leases].

namespace lazyshard {

// Of this rank's elements of `sharded`, as local_elements shows them now.
int64_t open_lease(const at::Tensor& sharded);
// Any thread may call these. The first ends the lease too; the second ignores one that has ended.
at::Tensor take_lease(int64_t number);
void end_lease(int64_t number);

// A number for the ranks that share `sharded`, which keeps nothing alive.
int64_t identify_ranks(const at::Tensor& sharded);
// For a save's own thread. The first throws if one of those is lost. The second is collective.
void check_for_losses(int64_t number);
std::string first_text_aside_among(int64_t number, int64_t series, const std::string& text);

}  // namespace lazyshard

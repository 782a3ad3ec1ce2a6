#pragma once

#include "csrc/runtime/context.h"

// Single tensors into and out of their sharded form.

namespace lazyshard {

// A plain tensor with the value of a sharded one. A read.
at::Tensor plain_copy(const at::Tensor& sharded);

// The same for any tensor, outside autograd.
at::Tensor whole_copy(const at::Tensor& tensor);

// An alias of this rank's elements, in the shape of its chunk if it has a spec. It may be `watched`
// for edits; otherwise only an overwrite may change it.
at::Tensor local_elements(const at::Tensor& sharded, bool watched);

// The same, watched, for a user. It refuses a partial view.
at::Tensor checked_local_shard(const at::Tensor& tensor);

// Throws unless the owners of each tensor have made the same writes to it.
void verify_all(c10::ArrayRef<at::Tensor> sharded);

// Collective on each of their contexts that has no more than `ranks` ranks. Throws on all if the
// ranks hold different values of any, which `function` cannot work with.
void refuse_private(c10::ArrayRef<at::Tensor> sharded, int64_t ranks, const std::string& function);
// Collective. Those whose values differ between the ranks get the first rank's.
void take_first_values(c10::ArrayRef<at::Tensor> sharded);
// The plain, dense `buffer` gets the value of `sharded`, and holds it from then on.
void borrow_buffer(const at::Tensor& sharded, const at::Tensor& buffer);

// Writes that leave the values to the caller, who fills local_elements before the scope ends.
// `numbers` and `plain` are its operands.
void begin_overwrite(c10::ArrayRef<at::Tensor> sharded, c10::ArrayRef<double> numbers,
                     c10::ArrayRef<at::Tensor> plain);
// Collective. Returns which of them any rank has `changed`. Those are filled if every rank
// `completed`, and otherwise cannot be read until they are. One more entry says if any failed.
std::vector<bool> end_overwrite(c10::ArrayRef<at::Tensor> sharded, std::vector<bool> changed,
                                bool completed);

// Collective. Writes the first rank's `plain` to the whole view `sharded`.
void write_from_first(const at::Tensor& sharded, const at::Tensor& plain);

// A sharded tensor laid out as `like`, from this rank's elements. A write.
at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op,
                      const OperandHashes& operands, size_t item);

// `tensor.data = value` for a sharded tensor, which stays sharded. Its old aliases keep the old
// value. False if this rank alone gave it another shape, dtype or device: then it is plain here.
bool assign_data(const at::Tensor& tensor, const at::Tensor& value);

// Makes `tensor` and its gradient plain, in place; or the gradient alone.
void unshard_in_place(const at::Tensor& tensor);
void unshard_gradient(const at::Tensor& tensor);

// Shards optimizer state that has its sharded parameter's shape. False if the ranks'
// differ, and then it stays as it is.
bool match_state(const at::Tensor& parameter, const at::Tensor& state);
// The same inside a collective scope, for plain state of any shape, such as packed codes.
void shard_beside(const at::Tensor& parameter, const at::Tensor& state);

// Equal on all ranks if they have written the same values to `tensors`. Nothing unless all of those
// are whole gradients that every rank has just been given, and are stored together.
std::optional<int64_t> hash_of_values(c10::ArrayRef<at::Tensor> tensors);

}  // namespace lazyshard

#pragma once

#include <ATen/core/Tensor.h>

// Note [Wrappers]
// A DTensor or a quantized weight keeps its values in inner tensors, and those are what is sharded.
// Autograd's leaf is then the wrapper. One inner tensor, its carrier, has the shape of the gradient
// and stands for the parameter in the engine: the average lands in the carrier's `.grad`, and the
// Python package moves it from there to the wrapper's, and back before it is next needed.
//
// The engine is told of the wrappers for one backward at a time. torch.utils.swap_tensors, which
// Module.to uses on them, refuses a tensor to which any other reference exists, even a weak one.

namespace lazyshard {

// Replaces this thread's pairs.
void set_wrappers(c10::ArrayRef<at::Tensor> wrappers, c10::ArrayRef<at::Tensor> carriers);

// Each returns its argument if that is in no pair.
const at::Tensor& autograd_leaf_of(const at::Tensor& carrier);
const at::Tensor& carrier_of(const at::Tensor& wrapper);

}  // namespace lazyshard

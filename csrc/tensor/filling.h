#pragma once

#include "csrc/tensor/sharded_storage.h"

// A parameter that was sharded from the meta device holds garbage until it has been overwritten,
// at once or part by part. So does one that a failed load has overwritten in part.

namespace lazyshard {

// Throws if the sharded `tensor` shows an element that has no right value.
void check_filled(const at::Tensor& tensor);

// Every element that the sharded `tensor` shows has been written.
void note_filled(const at::Tensor& tensor);

}  // namespace lazyshard

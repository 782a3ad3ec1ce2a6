#pragma once

#include "csrc/tensor/sharded_storage.h"

// A parameter that was sharded from the meta device holds garbage until it has been overwritten,
// at once or part by part. So does one that a failed load has overwritten in part. And one whose
// `.data` was assigned a plain tensor is out of date once that tensor changes.

namespace lazyshard {

// Throws if the sharded `tensor` shows an element that has no right value.
void check_filled(const at::Tensor& tensor);

// Every element that the sharded `tensor` shows has been written.
void note_filled(const at::Tensor& tensor);

// The sharded `tensor` has just been made from the plain, dense `origin`.
void note_origin(const at::Tensor& tensor, const at::Tensor& origin);

}  // namespace lazyshard

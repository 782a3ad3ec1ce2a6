#pragma once

#include "csrc/runtime/sharded_storage.h"
#include "csrc/tensor/fingerprint.h"

// A parameter that was sharded from the meta device holds garbage until it has been overwritten,
// at once or part by part. So does one that a failed load has overwritten in part.

namespace lazyshard {

// False if check_initialized() and mark_initialized() have nothing to do for it.
bool needs_init_check(const ShardedStorage& storage);

// Throws if the sharded `tensor` shows an element that has no right value.
void check_initialized(const at::Tensor& tensor);

// Every element that the sharded `tensor` shows has been written.
void mark_initialized(const at::Tensor& tensor);

// A model from the meta device is "starting" until its first backward or step. Until it first runs,
// the ranks may initialize it under any seeds, or on one rank with placeholders on the others.
bool is_starting(const ShardedStorage& storage);
// Before a write that replaces its values. Its start is over unless every rank is about to make
// one, and none has run the model.
void confirm_start(const ShardedStorage& storage);
// True if, meanwhile, this rank's own values were dropped for the first rank's.
bool is_overruled(const ShardedStorage& storage);
// A forward over these parameters is about to run.
void note_forward(c10::ArrayRef<at::Tensor> parameters);

// This rank's part of `flat`, a whole tensor in memory order that it is about to write to `target`.
at::Tensor own_part(const ShardedStorage& target, const at::Tensor& flat, const ChunkLayout& layout,
                    OperandHashes& operands, size_t item = 0);

}  // namespace lazyshard

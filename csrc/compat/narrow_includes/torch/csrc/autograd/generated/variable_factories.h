#pragma once

// lazyshard calls at::empty, not torch::empty and its kin. See ATen/ATen.h in this folder.

#include <ATen/ops/full_like.h>  // For Adagrad's inline constructor.

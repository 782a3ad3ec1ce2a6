#pragma once

// Only the optimizers' own sources serialize them. See ATen/ATen.h in this folder.

#include <torch/serialize/archive.h>
#include <torch/types.h>

#define _TORCH_OPTIM_SERIALIZE_WITH_TEMPLATE_ARG(optimizer)  // NOLINT(bugprone-reserved-identifier)

#pragma once

// c10d's headers include <ATen/ATen.h>, which declares every op twice over: half of the time that
// torch's headers take to parse. While lazyshard itself compiles, this stands in for it, with what
// the inline code of those headers uses. So do the other headers in this folder. A torch newer than
// the tested ones gets the real ones.

#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <ATen/Tensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

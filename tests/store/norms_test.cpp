#include "csrc/store/norms.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

namespace lazyshard {

TEST(Norms, PartsCombineToTheWhole) {
  const at::Tensor whole = at::randn({10}, at::kDouble);
  for (const double order :
       {0.0, 0.5, 1.0, 2.0, 300.0, -1.0, double{INFINITY}, -double{INFINITY}}) {
    for (const int64_t cut : {0, 3, 10}) {
      const auto norm = [&](int64_t begin, int64_t end) {
        return partial_norm(whole.slice(0, begin, end), order).item<double>();
      };
      EXPECT_NEAR(combine_norms(norm(0, cut), norm(cut, 10), order),
                  at::linalg_vector_norm(whole, order).item<double>(), 1e-9);
    }
  }
}

}  // namespace lazyshard

// What the fallback adds to an op whose operand is already gathered.

#include <ATen/ops/ones.h>
#include <benchmark/benchmark.h>

#include "csrc/runtime/setup/sharding.h"
#include "dispatch/registration.h"

namespace lazyshard {
namespace {

using Op = at::Tensor (*)(const at::Tensor& weight, const at::Tensor& input);

at::Tensor matmul(const at::Tensor& weight, const at::Tensor& input) { return input.mm(weight); }
at::Tensor add(const at::Tensor& weight, const at::Tensor& input) { return input + weight; }
at::Tensor view(const at::Tensor& weight, const at::Tensor& /*input*/) { return weight.t(); }

double nanoseconds_per_call(Op op, const at::Tensor& weight, const at::Tensor& input) {
  constexpr int kCalls = 1000;
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) {
    benchmark::DoNotOptimize(op(weight, input));
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
             .count() /
         kCalls;
}

// Plain and sharded batches alternate, and the best of each counts.
void dispatch(benchmark::State& state, Op op, const char* transport) {
  register_kernels();
  const at::Tensor plain = at::ones({4, 4});
  const at::Tensor sharded = plain.clone();
  const auto context = std::make_shared<ShardingContext>(Groups(), at::kCPU);
  shard_model(*context, {{{"weight", sharded}}}, {.transport = transport});
  double best_plain = INFINITY;
  double best_sharded = INFINITY;
  for ([[maybe_unused]] auto batch : state) {
    best_plain = std::min(best_plain, nanoseconds_per_call(op, plain, plain));
    best_sharded = std::min(best_sharded, nanoseconds_per_call(op, sharded, plain));
  }
  state.counters["plain_ns"] = best_plain;
  state.counters["added_ns"] = best_sharded - best_plain;
  state.counters["ratio"] = best_sharded / best_plain;
}

BENCHMARK_CAPTURE(dispatch, mm_c10d, matmul, "c10d");
BENCHMARK_CAPTURE(dispatch, mm_shm, matmul, "shm");
BENCHMARK_CAPTURE(dispatch, add_c10d, add, "c10d");
BENCHMARK_CAPTURE(dispatch, view_c10d, view, "c10d");

}  // namespace
}  // namespace lazyshard

BENCHMARK_MAIN();

// One of four ranks that try every option and guard of lazyshard.h, against a plain model that gets
// every rank's data. Its arguments are STORE TRANSPORT RANK 4.

#include <lazyshard/lazyshard.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <iostream>

namespace {

using torch::nn::Sequential;
constexpr int kRanks = 4;

Sequential make_model() {
  at::manual_seed(0);
  return Sequential(torch::nn::Linear(5, 7), torch::nn::Tanh(), torch::nn::Linear(7, 3));
}

at::Tensor loss_of(Sequential& model, int step, int rank) {
  at::manual_seed(step * kRanks + rank);
  return model->forward(at::randn({6, 5})).to(at::kFloat).square().mean();
}

void expect_error(const std::string& words, const std::function<void()>& body) {
  std::string message = "no error";
  try {
    body();
  } catch (const c10::Error& error) {
    message = error.msg();
  }
  TORCH_CHECK(message.find(words) != std::string::npos, message, " lacks ", words);
}

void expect_same(const Sequential& sharded, const Sequential& plain, double tolerance = 1e-5) {
  for (size_t index = 0; index < plain->parameters().size(); ++index) {
    TORCH_CHECK(at::allclose(sharded->parameters()[index], plain->parameters()[index], tolerance,
                             tolerance));
  }
}

struct Job {
  // Each step takes two batches, the first under no_sync. Midway the model is saved and loaded.
  template <typename Optimizer>
  Sequential train(const lazyshard::Group& group, lazyshard::Options options,
                   double tolerance = 1e-5) const {
    Sequential model = make_model();
    Sequential plain = make_model();
    options.transport = transport;
    lazyshard::shard(*model, group, options);
    Optimizer optimizer(model->parameters(), 0.01);
    Optimizer reference(plain->parameters(), 0.01);
    const auto forward = [&](int batch) {
      const lazyshard::MixedPrecisionGuard precision(*model);
      return loss_of(model, batch, rank);
    };
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      {
        const lazyshard::NoSyncGuard local(*model);
        lazyshard::backward(forward(2 * step));
        TORCH_CHECK(!lazyshard::is_sharded(model->parameters()[0].grad()));
      }
      lazyshard::backward(forward(2 * step + 1));
      TORCH_CHECK(lazyshard::is_sharded(model->parameters()[0].grad()));
      lazyshard::step(optimizer);

      reference.zero_grad();
      for (int part = 0; part < 2 * kRanks; ++part) {
        (loss_of(plain, 2 * step + part / kRanks, part % kRanks) / kRanks).backward();
      }
      reference.step();

      if (std::array<std::stringstream, 2> files; step == 1) {
        {
          const lazyshard::SummonGuard whole(*model, optimizer);
          torch::save(model, files[0]);
          torch::save(optimizer, files[1]);
        }
        torch::load(model, files[0]);
        torch::load(optimizer, files[1]);
        const lazyshard::MixedPrecisionGuard precision(*model);
        const c10::ScalarType dtype = options.param_dtype.value_or(at::kFloat);
        TORCH_CHECK(model->forward(at::ones({5})).dtype() == dtype);
        TORCH_CHECK(lazyshard::cast_for_forward(model->parameters()[0]).dtype() == dtype);
      }
    }
    expect_same(model, plain, tolerance);
    return model;
  }

  static int64_t stored(const Sequential& model, size_t index = 0) {
    return lazyshard::local_shard(model->parameters()[index]).numel();
  }

  lazyshard::Group subgroup(const std::vector<int>& ranks) const {
    return lazyshard::gloo_subgroup(
        c10::make_intrusive<c10d::PrefixStore>(c10::Join(",", ranks), store), rank, ranks);
  }

  void try_options() const {
    using namespace torch::optim;
    TORCH_CHECK(stored(train<AdamW>(world, {})) == (rank < 3 ? 9 : 8));
    TORCH_CHECK(stored(train<RMSprop>(world, {.strategy = "no_shard"})) == 35);
    const Sequential kept = train<Adagrad>(world, {.strategy = "shard_grad_op"});
    TORCH_CHECK(lazyshard::stats(*kept).at("window_bytes") >= 4 * (35 + 7 + 21 + 3));

    const lazyshard::Options hybrid{.strategy = "hybrid_shard",
                                    .specs = {{"0.weight", {1, {"rank:3", "rank:0/cpu"}}}},
                                    .replicate_group = subgroup({rank % 2, rank % 2 + 2})};
    TORCH_CHECK(stored(train<SGD>(subgroup({rank / 2 * 2, rank / 2 * 2 + 1}), hybrid)) ==
                (rank % 2 == 1 ? 21 : 14));

    const Sequential placed = train<SGD>(
        world, {.cpu_offload = true,
                .device = at::kCPU,
                .specs = {{"*.weight", {0, {"rank:1"}}}, {"2.weight", {0, {"rank:2"}}}}});
    TORCH_CHECK(stored(placed) == (rank == 1 ? 35 : 0) &&
                stored(placed, 2) == (rank == 2 ? 21 : 0));

    Sequential narrow =
        train<SGD>(world, {.param_dtype = at::kBFloat16, .reduce_dtype = at::kFloat}, 1e-3);
    TORCH_CHECK(lazyshard::cast_for_forward(narrow->parameters()[0]).dtype() == at::kBFloat16);
    {
      const lazyshard::MixedPrecisionGuard precision(*narrow);
      TORCH_CHECK(narrow->forward(at::ones({5})).dtype() == at::kBFloat16);
    }
    TORCH_CHECK(narrow->forward(at::ones({5})).dtype() == at::kFloat);
  }

  void try_mistakes() const {
    Sequential model = make_model();
    const auto shard = [&](const lazyshard::Options& options) {
      return [&, options] { lazyshard::shard(*model, world, options); };
    };
    expect_error("on rank 2, strategy must be", shard({.strategy = rank == 2 ? "x" : "no_shard"}));
    expect_error("strategy is 'full_shard' on rank 0 but 'no_shard' on rank 1",
                 shard({.strategy = rank == 1 ? "no_shard" : "full_shard"}));
    expect_error("'9.*' in specs matches no", shard({.specs = {{"9.*", {0, {"rank:0"}}}}}));
    expect_error("'0.bias' names rank 4", shard({.specs = {{"0.bias", {0, {"rank:4"}}}}}));
    expect_error("param_dtype must be", shard({.param_dtype = at::kInt}));
    TORCH_CHECK(!lazyshard::is_sharded(model->parameters()[0]));
  }

  // The engine finds ranks that wait for each other in a group's collectives by that group's name.
  void check_group_name() const {
    TORCH_CHECK(c10d::resolve_process_group(world->getGroupName()) == world);
    const std::vector<uint8_t> name(world->getGroupName().begin(), world->getGroupName().end());
    TORCH_CHECK(store->compareSet("name", std::vector<uint8_t>(), name) == name);
  }

  void try_replaced_data() const {
    Sequential model = make_model();
    lazyshard::shard(*model, world, {.specs = {{"2.*", {0, {"rank:1"}}}}});
    {
      const lazyshard::SummonGuard whole(*model, {.rank0_only = true});
      expect_error("inside summon", [&] { lazyshard::backward(loss_of(model, 0, rank)); });
    }
    lazyshard::unshard(*model[2]);
    for (const at::Tensor& parameter : model->parameters()) {
      parameter.set_data(lazyshard::full_tensor(parameter));
    }
    expect_error("did not see", [&] { loss_of(model, 0, rank).backward(); });
    model->zero_grad();
    lazyshard::backward(loss_of(model, 0, rank));
    TORCH_CHECK(lazyshard::is_sharded(model->parameters()[0].grad()) &&
                !lazyshard::is_sharded(model->parameters()[2].grad()));
  }

  void try_guards() const {
    const torch::NoGradGuard no_grad;
    Sequential model = make_model();
    Sequential plain = make_model();
    lazyshard::shard(*model, world, {.transport = transport});
    const at::Tensor bias = model->parameters()[1];
    {
      const lazyshard::SummonGuard whole(*model, {.rank0_only = true});
      TORCH_CHECK(lazyshard::is_sharded(bias) == (rank != 0));
      if (rank == 0) {
        bias.data_ptr<float>()[6] = 5;
      }
    }
    plain->parameters()[1][6] = 5;
    expect_error("a mistake", [&] {
      const lazyshard::SummonGuard whole(*model);
      bias.zero_();
      TORCH_CHECK(false, "a mistake");
    });
    if (rank == 3) {
      const lazyshard::GatheredGuard gathered(*model);
      TORCH_CHECK(bias.const_data_ptr<float>()[6] == 5);
    }
    expect_error("lazyshard", [&] { bias.data_ptr(); });
    expect_same(model, plain, 0);

    const at::Tensor columns =
        lazyshard::shard_tensor(at::eye(3), world, {1, {"rank:2", "rank:0"}});
    const std::array widths{1, 0, 2, 0};
    TORCH_CHECK(lazyshard::local_shard(columns).size(1) == widths.at(rank));
  }

  c10::intrusive_ptr<c10d::Store> store;
  std::string transport;
  int rank;
  lazyshard::Group world = lazyshard::gloo_group(store, rank, kRanks);
};

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): that prints the failure, and ends the process.
int main(int /*count*/, char** arguments) {
  const Job job{c10::make_intrusive<c10d::FileStore>(arguments[1], kRanks), arguments[2],
                std::stoi(arguments[3])};
  job.check_group_name();
  job.try_options();
  job.try_mistakes();
  job.try_guards();
  job.try_replaced_data();
  std::cout << "passed\n";
}

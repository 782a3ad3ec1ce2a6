// Trains a small network, sharded, with no Python. It saves into FOLDER, and resumes from there if
// it is run again with more STEPS, on any number of ranks. Start one process for each rank:
//   train /tmp/run 100 0 2 & train /tmp/run 100 1 2

#include <lazyshard/lazyshard.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <filesystem>
#include <iomanip>
#include <iostream>

namespace {

void train(const std::filesystem::path& folder, int steps, int rank, int ranks) {
  std::filesystem::create_directories(folder);
  const auto store = c10::make_intrusive<c10d::FileStore>(folder / c10::str("store", steps), ranks);
  const lazyshard::Group group = lazyshard::gloo_group(store, rank, ranks);

  at::manual_seed(rank);  // The weights start from rank 0's.
  torch::nn::Sequential model(torch::nn::Linear(4, 16), torch::nn::Tanh(),
                              torch::nn::Linear(16, 1));
  lazyshard::shard(*model, group);
  torch::optim::Adam optimizer(model->parameters(), 0.03);

  // What torch::load reads is whole, until the next backward and step shard it again.
  at::Tensor done = at::zeros({}, at::kInt);
  if (std::filesystem::exists(folder / "done.pt")) {
    torch::load(model, folder / "model.pt");
    torch::load(optimizer, folder / "optimizer.pt");
    torch::load(done, folder / "done.pt");
  }

  for (int step = done.item<int>(); step < steps; ++step) {
    at::manual_seed(step * ranks + rank);  // Each rank has its own data.
    const at::Tensor x = at::randn({32, 4});
    const at::Tensor loss = at::mse_loss(model->forward(x), x.sum(1, /*keepdim=*/true));
    optimizer.zero_grad();
    lazyshard::backward(loss);
    lazyshard::step(optimizer);
    if (rank == 0 && (step == done.item<int>() || step == steps - 1)) {
      std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
    }
  }

  if (rank == 0) {  // It reads alone, and the others serve it until it exits.
    const lazyshard::SummonGuard whole(*model, optimizer, {.writeback = false});
    torch::save(model, folder / "model.pt");
    torch::save(optimizer, folder / "optimizer.pt");
    torch::save(done.clamp_min(steps), folder / "done.pt");
  }

  const at::Tensor weight = model->parameters().front();
  const int64_t stored =
      (lazyshard::is_sharded(weight) ? lazyshard::local_shard(weight) : weight).numel();
  std::cout << "rank " << rank << " stores " << stored << " of " << weight.numel()
            << " weights, whose sum is " << std::setprecision(9) << weight.sum().item<float>()
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: train FOLDER STEPS RANK RANKS\n";
    return 2;
  }
  try {
    train(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), std::stoi(argv[4]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

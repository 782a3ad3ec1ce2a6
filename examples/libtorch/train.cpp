// Trains a small network, sharded, with no Python. Start one process for each rank:
//   train /tmp/meeting-file 0 2 & train /tmp/meeting-file 1 2

#include <lazyshard/lazyshard.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <iostream>

namespace {

void train(const std::string& file, int rank, int ranks) {
  const auto store = c10::make_intrusive<c10d::FileStore>(file, ranks);
  const lazyshard::Group group = lazyshard::gloo_group(store, rank, ranks);

  at::manual_seed(rank);  // The data differs. The weights start from rank 0's.
  torch::nn::Sequential model(torch::nn::Linear(4, 16), torch::nn::Tanh(),
                              torch::nn::Linear(16, 1));
  lazyshard::shard(*model, group);
  torch::optim::Adam optimizer(model->parameters(), 0.03);

  for (int step = 0; step <= 100; ++step) {
    const at::Tensor x = at::randn({32, 4});
    const at::Tensor loss = at::mse_loss(model->forward(x), x.sum(1, /*keepdim=*/true));
    optimizer.zero_grad();
    lazyshard::backward(loss);
    lazyshard::step(optimizer);
    if (rank == 0 && step % 100 == 0) {
      std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
    }
  }

  const at::Tensor weight = model->parameters().front();
  std::cout << "rank " << rank << " stores " << lazyshard::local_shard(weight).numel() << " of "
            << weight.numel() << " weights, whose sum is " << weight.sum().item<float>() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: train FILE RANK RANKS\n";
    return 2;
  }
  try {
    train(argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

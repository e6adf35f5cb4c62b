// Trains a stack of square matrices from the weights in start.safetensors, as docs/sharding.md describes. At its end
// each rank prints the most memory that it has used, on the host and on the device.
#include <fstream>

#include "gputrain/comm/communicator.h"
#include "gputrain/gputrain.h"

namespace {

using torch::Tensor;

struct Stack : torch::nn::Module {
  Stack(int layers, int width) {
    for (int layer = 0; layer < layers; ++layer)
      weights.push_back(register_parameter(std::to_string(layer), torch::empty({width, width})));
  }

  Tensor forward(Tensor x) const {
    for (const Tensor& weight : weights)
      x = gputrain::with_parameters({weight}, [&] { return x + torch::linear(x, weight).tanh(); });
    return x;
  }

  std::vector<Tensor> weights;
};

std::int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  std::int64_t kilobytes = 0;
  status >> kilobytes;
  return kilobytes * 1024;
}

}  // namespace

int main(int argc, char** argv) {
  int layers = 1, width = 1;
  gputrain::CommandLine command("Trains a stack of matrices.", {.batch_size = 4, .precision = "fp32"});
  command.add("layers", &layers, "how many matrices");
  command.add("width", &width, "their size");
  return command.run(argc, argv, [&](gputrain::Group& group, const gputrain::TrainerOptions& options) {
    const auto model = std::make_shared<Stack>(layers, width);
    const auto loss = [&](const gputrain::Batch& batch) {
      return gputrain::Loss(model->forward(batch[0]).square().mean(1).sum(), static_cast<double>(batch[0].size(0)));
    };
    gputrain::Trainer trainer(group, model, loss, options);
    gputrain::load_weights(*model, "start.safetensors");
    const auto data =
        std::make_shared<gputrain::TensorDataset>(gputrain::Batch{torch::arange(8 * width).sin().view({8, -1})});
    const auto validation = std::make_shared<gputrain::TensorDataset>(gputrain::Batch{torch::ones({1, width})});
    const int code = trainer.fit(data, validation).exit_code();
    const auto* accelerator = group.communicator().accelerator();
    fmt::print("peaks {} {}\n", peak_resident_bytes(), accelerator != nullptr ? accelerator->peak_bytes() : 0);
    return code;
  });
}

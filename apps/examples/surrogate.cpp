// A regression surrogate for a slow simulation, which stops by itself when it no longer improves:
//
//   gputrain run --gpus 2 --run-dir runs/surrogate -- example-surrogate
//   example-surrogate --predict runs/surrogate/best.safetensors

#include <gputrain/gputrain.h>

namespace {

namespace nn = torch::nn;

// The scales of the data are buffers, so the weights file has all that a prediction needs.
struct Surrogate : nn::Module {
  explicit Surrogate(int width)
      : layers(register_module("layers", nn::Sequential(nn::Linear(3, width), nn::Tanh(), nn::Linear(width, width),
                                                        nn::Tanh(), nn::Linear(width, 1)))) {}
  torch::Tensor forward(const torch::Tensor& x) { return layers->forward((x - mean) / spread); }

  nn::Sequential layers;
  torch::Tensor mean = register_buffer("mean", torch::zeros(3));
  torch::Tensor spread = register_buffer("spread", torch::ones(3));
};

// Stands for your simulation: where a damped spring is, given its frequency, its damping and the time.
gputrain::Batch simulate(std::int64_t samples) {
  const torch::Tensor x = torch::rand({samples, 3}) * torch::tensor({3.0, 1.0, 2.0});
  const auto columns = x.split(1, 1);
  const torch::Tensor y = torch::exp(-columns[1] * columns[2]) * torch::cos(columns[0] * columns[2]);
  return {x, y + 0.02 * torch::randn_like(y)};
}

void predict(Surrogate& model, const std::string& file) {
  gputrain::load_weights(model, file);
  model.eval();
  const torch::NoGradGuard no_grad;
  std::printf("%.6f\n", model.forward(torch::tensor({{2.0, 0.5, 1.0}})).item<double>());
}

int train(gputrain::Group& group, const std::shared_ptr<Surrogate>& model, const gputrain::TrainerOptions& options) {
  const gputrain::Batch training = simulate(8192);
  const gputrain::Batch validation = simulate(512);
  model->mean.copy_(training[0].mean(0));
  model->spread.copy_(training[0].std(0));

  const auto errors = [&](const gputrain::Batch& batch) { return model->forward(batch[0]) - batch[1]; };
  const auto loss = [&](const gputrain::Batch& batch) {
    return gputrain::Loss(errors(batch).square().sum(), static_cast<double>(batch[0].size(0)));
  };
  gputrain::Trainer trainer(group, model, loss, options);
  trainer.set_metrics([&](const gputrain::Batch& batch) {
    return std::map<std::string, gputrain::Loss>{
        {"mae", {errors(batch).abs().sum(), static_cast<double>(batch[0].size(0))}}};
  });
  return trainer
      .fit(std::make_shared<gputrain::TensorDataset>(training), std::make_shared<gputrain::TensorDataset>(validation))
      .exit_code();
}

}  // namespace

int main(int argc, char** argv) {
  gputrain::CommandLine line("Fit a surrogate for a damped spring.", {.epochs = 1000,
                                                                      .batch_size = 64,
                                                                      .lr = 3e-3,
                                                                      .precision = "fp32",
                                                                      .eval_every = 100,
                                                                      .best_metric = "mae:min",
                                                                      .patience = 5});
  int width = 32;
  std::string weights;
  line.add("width", &width, "units in each hidden layer");
  line.add("predict", &weights, "do not train: print what this weights file predicts for one input");
  line.on_check([&](const gputrain::TrainerOptions&) {
    if (width < 1) throw gputrain::InputError("--width is below 1", "give the number of units, such as 32");
  });
  return line.run(argc, argv, [&](gputrain::Group& group, const gputrain::TrainerOptions& options) {
    torch::manual_seed(options.seed);
    const auto model = std::make_shared<Surrogate>(width);
    if (weights.empty()) return train(group, model, options);
    predict(*model, weights);
    return 0;
  });
}

// Makes the mistake that its argument names. A failed fit ends the job, so each needs a process.
#include "gputrain/gputrain.h"

namespace {

using gputrain::Batch;
using gputrain::Trainer;
using torch::Tensor;

struct Forgetful : torch::optim::Optimizer {
  explicit Forgetful(const std::vector<Tensor>& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1e-3)) {}
  Tensor step(LossClosure /*closure*/) override { return {}; }
};

struct Ragged : gputrain::TensorDataset {
  using TensorDataset::TensorDataset;
  bool is_ragged() const override { return true; }
};

int make_mistake(gputrain::Group& group, const std::string& mistake) {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(2, 2), torch::nn::Linear(2, 1));
  if (mistake == "ragged-sync") model->push_back(gputrain::BatchNorm(torch::nn::BatchNormOptions(1)));
  const Tensor first = model->parameters()[0];
  if (mistake.starts_with("frozen")) first.requires_grad_(false);
  if (mistake == "frozen-other" || mistake == "frozen-by-rank") first.add_(1 + group.rank());
  gputrain::TrainerOptions options{.max_steps = 1, .precision = "fp32", .run_dir = "run"};
  options.graph = mistake.ends_with("graph");
  options.sync_batch_norm = mistake == "ragged-sync";
  options.shard_parameters = mistake.ends_with("shares");
  options.skip_frozen = mistake.starts_with("frozen");
  if (mistake == "frozen-later") options.accept_change = {"parameters", "frozen-weights"};
  if (mistake == "custom-sharded") options.shard_optimizer = true;
  if (mistake == "custom-groups") options.groups = {{"*.bias", 2}};
  const auto loss = [&](const Batch& batch) { return gputrain::Loss(model->forward(batch[0]).sum(), 1.0); };
  Trainer trainer(group, model.ptr(), loss, options);
  const auto make = [&](const Trainer::NamedTensors& weights) -> std::shared_ptr<torch::optim::Optimizer> {
    if (mistake == "custom-forgetful") return std::make_shared<Forgetful>(weights.values());
    if (mistake == "custom-lbfgs") return std::make_shared<torch::optim::LBFGS>(weights.values());
    const std::vector<Tensor> chosen = mistake == "custom-model"  ? model->parameters()
                                       : mistake == "custom-some" ? std::vector{weights["0.weight"]}
                                                                  : weights.values();
    return std::make_shared<torch::optim::Adam>(chosen, mistake == "custom-lr" ? 0.5 : options.lr);
  };
  if (mistake.starts_with("custom")) trainer.set_optimizer("mine", make);
  if (mistake.starts_with("gradients")) trainer.on_gradients([](std::int64_t, const Trainer::NamedTensors&) {});
  const Batch data = {torch::ones({4, 2})};
  if (mistake.starts_with("ragged")) return trainer.fit(std::make_shared<Ragged>(data)).exit_code();
  return trainer.fit(std::make_shared<gputrain::TensorDataset>(data)).exit_code();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  return gputrain::run([&](gputrain::Group& group) { return make_mistake(group, argv[1]); });
}

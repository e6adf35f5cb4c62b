// A small model with tied weights, trained by the Trainer and by a plain LibTorch loop.
#pragma once

#include "gputrain/models/tensor_file.h"
#include "gputrain/models/with_parameters.h"
#include "ranks.h"

namespace small_fit {

using gputrain::Batch;
using gputrain::Loss;
using gputrain::Trainer;
using gputrain::TrainerOptions;
using gputrain::models::Tensors;
using torch::Tensor;

constexpr std::int64_t kWords = 11, kWidth = 6, kSamples = 22;

struct Model : torch::nn::Module {
  Model() {
    for (const char* name : {"first", "second", "third"}) {
      layers.push_back(register_module(
          name, torch::nn::Sequential(torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})),
                                      torch::nn::Linear(kWidth, 9), torch::nn::Tanh(), torch::nn::Linear(9, kWidth))));
    }
    register_module("head", std::make_shared<torch::nn::Module>())->register_parameter("weight", embed->weight);
    // Not random, so that stored checkpoints belong to the same start in every release.
    double phase = 0;
    for (const Tensor& parameter : parameters())
      parameter.detach().copy_((torch::arange(parameter.numel()) * 1.7 + ++phase).sin().view_as(parameter) / 2);
  }

  /// A batch is words, the words that follow them, and optionally pairs of places whose states are mixed.
  Loss loss(const Batch& batch) {
    Tensor state = gputrain::with_parameters(embed->parameters(), [&] { return embed(batch[0].flatten()); });
    if (batch.size() > 2) state = state.index_add(0, batch[2][0], state.index_select(0, batch[2][1]));
    for (torch::nn::Sequential& layer : layers) state = through(layer, state);
    const Tensor logits =
        gputrain::with_parameters({embed->weight}, [&] { return torch::linear(state, embed->weight); });
    // The mean is the same, and no step overflows under fp16's first loss scale.
    return {torch::cross_entropy_loss(logits, batch[1].flatten(), {}, at::Reduction::Sum) / 256,
            static_cast<double>(batch[1].numel()) / 256};
  }

  torch::nn::Embedding embed = register_module("embed", torch::nn::Embedding(kWords, kWidth));
  std::vector<torch::nn::Sequential> layers;
  std::function<Tensor(torch::nn::Sequential&, const Tensor&)> through = [](auto& layer, const Tensor& state) {
    return gputrain::with_parameters(layer->parameters(), [&] { return state + layer->forward(state); });
  };
};

inline std::shared_ptr<gputrain::Dataset> rows() {
  const Tensor words = torch::arange(kSamples * 3).square().remainder(13).remainder(kWords).view({kSamples, 3});
  return std::make_shared<gputrain::TensorDataset>(Batch{words, (words * 3 + 1).remainder(kWords)});
}

/// The fourth step is an epoch's last, and has one sample, so all other ranks have none.
inline TrainerOptions options_in(const std::string& run_dir) {
  return {.max_steps = 6,
          .batch_size = 7,
          .optimizer = "sgd",
          .lr = 0.1,
          .momentum = 0.9,
          .precision = "fp32",
          .run_dir = run_dir};
}

inline Tensors copy_of(const torch::nn::Module& model) {
  Tensors copies = gputrain::models::state_of(model);
  for (auto& [name, tensor] : copies) tensor = tensor.detach().cpu().clone();
  return copies;
}

inline Tensors read(const std::filesystem::path& file) {
  group().barrier();
  return gputrain::models::read_tensors(file).tensors;
}

/// The largest difference, over the tensors of the first.
inline double distance(const Tensors& first, const Tensors& second) {
  REQUIRE(!first.empty());
  Tensor largest = torch::zeros({});
  for (const auto& [name, tensor] : first) largest = largest.maximum((tensor - second.at(name)).abs().max());
  return largest.item<double>();
}

struct Case {
  TrainerOptions options;
  std::function<void(Model&)> prepare_model = [](Model&) {};
  std::function<void(Trainer&)> prepare = [](Trainer&) {};
  std::shared_ptr<gputrain::Dataset> data = rows();
};

struct Outcome {
  Tensors weights;
  Trainer::Metrics validation;
  std::int64_t steps_made = 0;
};

inline Outcome fit(const Case& given) {
  const auto model = std::make_shared<Model>();
  given.prepare_model(*model);
  Trainer trainer(group(), model, [&](const Batch& batch) { return model->loss(batch); }, given.options);
  given.prepare(trainer);
  Outcome outcome;
  trainer.on_step([&](std::int64_t) { ++outcome.steps_made; });
  trainer.on_evaluation([&](std::int64_t, const Trainer::Metrics& metrics) { outcome.validation = metrics; });
  outcome.weights = read(trainer.fit(given.data, given.data).run_dir / "model.safetensors");
  CHECK(std::abs(trainer.evaluate(given.data).at("loss") - outcome.validation.at("loss")) < 1e-2);
  return outcome;
}

/// Stops after three steps, and goes on.
inline Outcome fit_in_two_parts(Case given) {
  given.options.run_dir += "-resumed";
  const std::int64_t steps = std::exchange(given.options.max_steps, 3);
  fit(given);
  given.options.max_steps = steps;
  Outcome outcome = fit(given);
  CHECK(outcome.steps_made == steps - 3);
  return outcome;
}

/// What a program without gputrain's Trainer would do, on one CPU.
struct PlainLoop {
  Outcome run(const Case& given) {
    const TrainerOptions& options = given.options;
    given.prepare_model(model);
    if (!optimizer) {
      optimizer = std::make_shared<torch::optim::SGD>(weights().values(),
                                                      torch::optim::SGDOptions(options.lr).momentum(options.momentum));
    }
    const gputrain::Sampler sampler(given.data->size(), {.batch_size = options.batch_size});
    gputrain::Position position;
    Tensors average;
    for (std::int64_t step = 1; step <= options.max_steps; ++step, position = sampler.after(position)) {
      model.zero_grad();
      const Loss loss = model.loss(given.data->load(sampler.samples(position)));
      (loss.sum / loss.weight).backward();
      before_update(step);
      if (options.clip_norm > 0) torch::nn::utils::clip_grad_norm_(weights().values(), options.clip_norm);
      optimizer->step(nullptr);
      for (const auto& [name, now] : copy_of(model))
        average[name] = step == 1 ? now : options.ema_decay * average[name] + (1 - options.ema_decay) * now;
    }
    for (const auto& [name, tensor] : gputrain::models::state_of(model)) tensor.detach().copy_(average[name]);
    const Loss all = model.loss(given.data->load(gputrain::Sampler(kSamples, {.batch_size = kSamples}).samples({})));
    return {average, {{"loss", (all.sum / all.weight).item<double>()}}};
  }

  Trainer::NamedTensors weights() const {
    Trainer::NamedTensors all;
    for (const auto& item : model.named_parameters()) {
      if (item.key() != "head.weight") all.insert(item.key(), item.value());
    }
    return all;
  }

  Model model;
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  std::function<void(std::int64_t)> before_update = [](std::int64_t) {};
};

inline void check_close(const Outcome& ours, const Outcome& plain, double tolerance = 2e-5) {
  CHECK(distance(ours.weights, plain.weights) < tolerance);
  CHECK(std::abs(ours.validation.at("loss") - plain.validation.at("loss")) < tolerance);
  CHECK(ours.validation.at("samples") == kSamples);
}

}  // namespace small_fit

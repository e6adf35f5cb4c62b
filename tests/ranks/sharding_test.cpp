// These write run directories, so they are hidden, and tests/e2e/test_sharding.py asks for them by their tags.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "small_fit.h"

namespace small_fit {
namespace {

using Catch::Matchers::ContainsSubstring;
using gputrain::with_parameters;
using torch::nn::Sequential;

Tensor residual(Sequential& layer, const Tensor& state) { return state + layer->forward(state); }

Tensor as_block(Sequential& layer, const Tensor& state) {
  return with_parameters(layer->parameters(), [&] { return residual(layer, state); });
}

Tensor recomputed(Sequential& layer, const Tensor& state, Tensor (*forward)(Sequential&, const Tensor&)) {
  return gputrain::recompute(*layer, std::bind_front(forward, layer), state);
}

/// Ways in which a model may go through a layer.
const std::map<std::string, std::function<Tensor(Sequential&, const Tensor&)>>& layer_styles() {
  static const std::map<std::string, std::function<Tensor(Sequential&, const Tensor&)>> styles = {
      {"recompute-inside",
       [](Sequential& layer, const Tensor& state) {
         return with_parameters(layer->parameters(), [&] { return recomputed(layer, state, residual); });
       }},
      {"recompute-outside", [](Sequential& layer, const Tensor& state) { return recomputed(layer, state, as_block); }},
      {"twice", [](Sequential& layer, const Tensor& state) { return as_block(layer, as_block(layer, state) / 2); }},
      {"nested",
       [](Sequential& layer, const Tensor& state) {
         return with_parameters(layer[0]->parameters(), [&] {
           return state + with_parameters({layer[1]->parameters()[0], layer[3]->parameters()[0]}, [&] {
                    const Tensor scaled = state * layer[0]->parameters()[0];
                    return torch::linear(torch::linear(scaled, layer[1]->parameters()[0]), layer[3]->parameters()[0]);
                  });
         });
       }},
      {"second-result",
       [](Sequential& layer, const Tensor& state) {
         Tensor second;
         const Tensor first = with_parameters(layer->parameters(), [&] {
           Tensor result = residual(layer, state);
           second = layer->forward(state / 2);
           return result;
         });
         return first + second / 4;
       }},
      // As with experts, the data decide which blocks a rank runs.
      {"routed", [](Sequential& layer, const Tensor& state) {
         const Tensor chosen = (state.select(1, 0) > 0.3).nonzero().flatten();
         return chosen.numel() == 0 ? state
                                    : state.index_copy(0, chosen, as_block(layer, state.index_select(0, chosen)));
       }}};
  return styles;
}

void freeze_all_but_biases(Model& model) {
  for (const auto& item : model.named_parameters()) item->requires_grad_(item.key().ends_with("bias"));
}

Case sharding_case(const std::string& name, const std::string& run_dir) {
  Case given{options_in(run_dir)};
  TrainerOptions& options = given.options;
  options.deterministic = options.shard_parameters = true;
  if (layer_styles().contains(name)) {
    given.prepare_model = [name](Model& model) { model.through = layer_styles().at(name); };
    options.micro_batch = name == "routed" ? 1 : 0;
  }
  if (name == "adamw" || name == "average") {
    options.optimizer = "adamw";
    options.momentum = 0;
    options.lr = 0.01;
    options.eps = 1e-3;
    options.clip_norm = 0.5;
    options.micro_batch = 2;
    options.groups = {{"*.bias", 2, 0}};
  }
  if (name == "average") options.ema_decay = 0.7;
  if (name == "bf16" || name == "fp16") options.precision = name;
  if (name.starts_with("frozen")) given.prepare_model = freeze_all_but_biases;
  options.skip_frozen = name.starts_with("frozen-skipped");
  if (name == "frozen-skipped-bf16") {
    options.precision = "bf16";
    given.prepare_model = [](Model& model) {
      freeze_all_but_biases(model);
      for (Sequential& layer : model.layers) layer[1]->to(torch::kBFloat16);
    };
  }
  return given;
}

Case unsharded(Case given) {
  given.options.shard_parameters = false;
  given.options.run_dir += "-whole";
  return given;
}

void check_same_tensors(const Tensors& first, const Tensors& second, double tolerance) {
  CHECK(first.size() == second.size());
  for (const auto& [name, tensor] : first) CHECK(tensor.dtype() == second.at(name).dtype());
  CHECK(distance(first, second) < tolerance);
}

std::unique_ptr<Trainer> trainer_of(const std::shared_ptr<Model>& model, const TrainerOptions& options) {
  return std::make_unique<Trainer>(group(), model, [model](const Batch& batch) { return model->loss(batch); }, options);
}

void check_against_whole_parameters(const std::string& name) {
  CAPTURE(name);
  const double tolerance = name.ends_with("bf16") ? 2e-2 : name == "fp16" ? 3e-3 : 5e-6;
  const Case given = sharding_case(name, "sharded-" + name);
  const Outcome ours = fit(given);
  check_close(ours, fit(unsharded(given)), tolerance);
  for (const char* file : {"model.safetensors", "optimizer.safetensors"}) {
    const auto last = [&](const Case& run) { return read(run.options.run_dir / "checkpoints/step-00000006" / file); };
    check_same_tensors(last(given), last(unsharded(given)), 4 * tolerance);
  }
  if (name == "sgd") check_close(ours, PlainLoop().run(given));
  CHECK(distance(fit_in_two_parts(given).weights, ours.weights) == 0);
}

}  // namespace

TEST_CASE("sharded parameters train as whole ones do, and resume exactly", "[.sharding]") {
  check_against_whole_parameters(GENERATE("average", "fp16", "frozen-skipped-bf16", "recompute-inside", "routed"));
}

TEST_CASE("other options and other ways to mark blocks do so too", "[.sharding-more]") {
  check_against_whole_parameters(
      GENERATE("sgd", "adamw", "bf16", "frozen", "recompute-outside", "twice", "nested", "second-result"));
}

TEST_CASE("a run goes from sharded parameters to whole ones, and back", "[.sharding-more]") {
  const std::string name = GENERATE("average", "frozen", "frozen-skipped");
  CAPTURE(name);
  Case given = sharding_case(name, "switched-" + name);
  Outcome ours;
  for (const int steps : {2, 4, 6}) {
    given.options.max_steps = steps;
    given.options.shard_parameters = steps != 4;
    ours = fit(given);
    CHECK(ours.steps_made == 2);
  }
  check_close(ours, fit(unsharded(given)));
}

TEST_CASE("sharded parameters start as rank 0's, or as the weights that are loaded later", "[.sharding]") {
  const bool loads = GENERATE(false, true);
  if (group().rank() == 0) gputrain::save_weights(Model(), "start.safetensors");
  group().barrier();
  const auto model = std::make_shared<Model>();
  for (const Tensor& parameter : model->parameters()) {
    if (loads || group().rank() > 0) parameter.detach().fill_(NAN);
  }
  const Case given = sharding_case("sgd", loads ? "loaded" : "from-rank-0");
  const auto trainer = trainer_of(model, given.options);
  if (loads) gputrain::load_weights(*model, "start.safetensors");
  CHECK(std::isfinite(trainer->evaluate(rows()).at("loss")));
  const Tensors weights = read(trainer->fit(rows()).run_dir / "model.safetensors");
  CHECK(distance(weights, PlainLoop().run(given).weights) < 2e-5);
}

TEST_CASE("a second Trainer goes on with the shares, and may unfreeze some", "[.sharding-more]") {
  const auto in_stages = [](bool shards) {
    const auto model = std::make_shared<Model>();
    freeze_all_but_biases(*model);
    TrainerOptions options = sharding_case("sgd", shards ? "stage" : "stage-whole").options;
    options.shard_parameters = shards;
    trainer_of(model, options)->fit(rows());
    for (const Tensor& parameter : model->parameters()) parameter.requires_grad_(true);
    options.run_dir += "-2";
    return read(trainer_of(model, options)->fit(rows()).run_dir / "model.safetensors");
  };
  check_same_tensors(in_stages(true), in_stages(false), 1e-5);
}

TEST_CASE("large parameters and synchronised batch norm work with sharding", "[.sharding]") {
  const auto train = [](bool shards) {
    torch::manual_seed(0);
    // One matrix divides evenly among the ranks, and the other does not.
    Sequential model(torch::nn::Conv2d(1056, 1001, 1), gputrain::BatchNorm(torch::nn::BatchNormOptions(1001)),
                     torch::nn::Flatten(), torch::nn::Linear(1001, 1049));
    const auto data = std::make_shared<gputrain::TensorDataset>(Batch{torch::randn({12, 1056, 1, 1})});
    TrainerOptions options = sharding_case("sgd", shards ? "large" : "large-whole").options;
    options.max_steps = 2;
    options.batch_size = 6;
    options.momentum = 0;
    options.sync_batch_norm = true;
    options.shard_parameters = shards;
    const auto loss = [&](const Batch& batch) {
      Tensor state = batch[0];
      for (auto& layer : *model)
        state = with_parameters(layer.ptr()->parameters(), [&] { return layer.forward(state); });
      return Loss(state.square().mean(1).sum(), static_cast<double>(state.size(0)));
    };
    return read(Trainer(group(), model.ptr(), loss, options).fit(data).run_dir / "model.safetensors");
  };
  check_same_tensors(train(true), train(false), 5e-6);
}

TEST_CASE("a sharded model says what it cannot do", "[.sharding]") {
  const auto model = std::make_shared<Model>();
  TrainerOptions options = sharding_case("sgd", "unused").options;
  options.eval_gradients = true;
  const auto trainer = trainer_of(model, options);
  CHECK_THROWS_WITH(gputrain::save_weights(*model, "no.safetensors"), ContainsSubstring("run's model.safetensors"));
  CHECK_THROWS_WITH(model->loss({torch::zeros({1}, torch::kInt64)}), ContainsSubstring("only in the Trainer's loss"));
  CHECK_THROWS_WITH(trainer_of(model, options_in("unused")), ContainsSubstring("an earlier Trainer has sharded"));
  for (const auto field : {&TrainerOptions::graph, &TrainerOptions::compress_gradients}) {
    TrainerOptions other = options;
    other.*field = true;
    CHECK_THROWS_WITH(trainer_of(std::make_shared<Model>(), other), ContainsSubstring("of sharded parameters"));
  }

  const auto plain = model->through;
  const auto check_refused = [&](const decltype(plain)& through, const std::string& message) {
    model->through = through;
    CHECK_THROWS_WITH(trainer->evaluate(rows()), ContainsSubstring(message));
  };
  check_refused(residual, "first.0.weight is sharded, and has no values here");
  check_refused(
      [](Sequential& layer, const Tensor& state) {
        return with_parameters(layer[0]->parameters(), [&] { return residual(layer, state); });
      },
      " is sharded, and has no values here");
  check_refused(
      [](Sequential& layer, const Tensor& state) {
        return state + with_parameters(layer->parameters(), [&] { return layer->parameters()[0].unsqueeze(0); });
      },
      "is a view of first.0.weight");
  check_refused(
      [](Sequential& layer, const Tensor& state) {
        return with_parameters(layer->parameters(),
                               [&] { return state * layer->parameters()[0].detach().clamp_(0, 1); });
      },
      "has changed first.0.weight");
  check_refused(
      [](Sequential& layer, const Tensor& state) {
        return torch::autograd::grad({as_block(layer, state).sum()}, {state}, {}, true, /*create_graph=*/true)[0];
      },
      "create_graph");
  model->through = plain;
  CHECK(std::isfinite(trainer->evaluate(rows()).at("loss")));
}

TEST_CASE("sharded runs are begun for another number of ranks", "[.sharding-begun]") {
  const std::string name = GENERATE("average", "frozen", "frozen-skipped");
  Case given = sharding_case(name, "handed-over/" + name);
  given.options.max_steps = 3;
  CHECK(fit(given).steps_made == 3);
}

TEST_CASE("sharded runs of another number of ranks go on", "[.sharding-resumed]") {
  const std::string name = GENERATE("average", "frozen", "frozen-skipped");
  const Case given = sharding_case(name, "handed-over/" + name);
  const Outcome ours = fit(given);
  CHECK(ours.steps_made == 3);
  check_close(ours, fit(unsharded(given)));
}

}  // namespace small_fit

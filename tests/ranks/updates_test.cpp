// These write run directories, so they are hidden, and tests/e2e/test_updates.py asks for them by their tags.
#include <catch2/generators/catch_generators.hpp>

#include "small_fit.h"

namespace small_fit {
namespace {

/// Momentum whose matrices are made nearly orthogonal, as in Muon. Its state is in members of its own.
class Orthogonal : public torch::optim::Optimizer {
 public:
  Orthogonal(const std::vector<Tensor>& weights, double lr)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(lr)) {
    for (const Tensor& weight : weights) momenta_.push_back(torch::zeros_like(weight));
  }

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (std::size_t index = 0; index < momenta_.size(); ++index) {
      const Tensor& weight = param_groups()[0].params()[index];
      Tensor change = momenta_[index].mul_(0.9).add_(weight.grad());
      if (change.dim() == 2) change = change / change.norm();
      if (change.dim() == 2) change = 1.5 * change - 0.5 * change.mm(change.t()).mm(change);
      weight.sub_(change, param_groups()[0].options().get_lr());
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize(archive, "momenta", momenta_);
  }
  void load(torch::serialize::InputArchive& archive) override { torch::optim::serialize(archive, "momenta", momenta_); }

 private:
  std::vector<Tensor> momenta_;
};

std::shared_ptr<torch::optim::Optimizer> make_custom(const std::string& name, const Trainer::NamedTensors& weights) {
  if (name == "orthogonal") return std::make_shared<Orthogonal>(weights.values(), 0.1);
  const auto settings = [](double lr) { return torch::optim::RMSpropOptions(lr).momentum(0.5).eps(0.5); };
  std::vector<Tensor> matrices, others;
  for (const Tensor& weight : weights.values()) (weight.dim() == 2 ? matrices : others).push_back(weight);
  return std::make_shared<torch::optim::RMSprop>(
      std::vector<torch::optim::OptimizerParamGroup>{
          {matrices}, {others, std::make_unique<torch::optim::RMSpropOptions>(settings(0.03))}},
      settings(0.1));
}

Case with_custom(const std::string& name, const std::string& run_dir) {
  Case given{options_in(run_dir)};
  given.prepare = [name](Trainer& trainer) { trainer.set_optimizer(name, std::bind_front(make_custom, name)); };
  return given;
}

Outcome plain_custom(const std::string& name, const Case& given) {
  PlainLoop plain;
  plain.optimizer = make_custom(name, plain.weights());
  return plain.run(given);
}

/// Sets the options of one way to run, and gives how far it may be from plain float32.
double choose_mode(const std::string& mode, TrainerOptions& options) {
  options.shard_optimizer = mode == "sharded" ? std::optional(true)
                            : mode == "plain" ? std::optional(false)
                                              : std::nullopt;
  options.fused_cpu = options.half_weights = mode == "fused" || mode == "bf16";
  options.graph = mode == "graph";
  options.deterministic = true;
  if (mode == "bf16" || mode == "fp16") options.precision = mode;
  return mode == "bf16" ? 5e-2 : mode == "fp16" ? 1e-2 : 2e-5;
}

/// Chains of one to four words, joined into one graph.
class Chains : public gputrain::Dataset {
 public:
  std::int64_t size() const override { return kSamples; }
  bool is_ragged() const override { return true; }
  Batch load(std::span<const gputrain::Sample> samples) const override {
    std::vector<std::int64_t> words, edges;
    for (const gputrain::Sample& sample : samples) {
      for (std::int64_t place = 0; place <= sample.index % 4; ++place) {
        if (place > 0) edges.insert(edges.end(), {std::ssize(words), std::ssize(words) - 1});
        words.push_back((sample.index + place * place) % kWords);
      }
    }
    const Tensor nodes = torch::tensor(words);
    return {nodes, (nodes + 2).remainder(kWords), torch::tensor(edges, torch::kInt64).view({-1, 2}).t(),
            torch::scalar_tensor(std::ssize(samples))};
  }
};

Case with_skipped_frozen(const std::string& run_dir) {
  Case given{options_in(run_dir)};
  given.options.skip_frozen = true;
  given.prepare_model = [](Model& model) { model.named_parameters()["head.weight"].requires_grad_(false); };
  return given;
}

Case handed_over(const std::string& name) {
  Case given =
      name == "average" ? with_skipped_frozen("handed-over/" + name) : with_custom(name, "handed-over/" + name);
  given.options.ema_decay = 0.7;
  return given;
}

}  // namespace

TEST_CASE("a custom optimizer trains as in plain LibTorch, and resumes exactly", "[.updates]") {
  const auto [name, mode] = GENERATE(table<std::string, std::string>(
      {{"rmsprop", "default"}, {"orthogonal", "fused"}, {"orthogonal", "bf16"}, {"rmsprop", "fp16"}}));
  CAPTURE(name, mode);
  Case given = with_custom(name, "custom-" + name + "-" + mode);
  const double tolerance = choose_mode(mode, given.options);
  given.options.clip_norm = 0.8;
  const Outcome ours = fit(given);
  check_close(ours, plain_custom(name, given), tolerance);
  CHECK(distance(fit_in_two_parts(given).weights, ours.weights) == 0);
}

TEST_CASE("a custom optimizer's groups follow the schedule", "[.updates]") {
  Case given = with_custom("rmsprop", "custom-schedule");
  given.options.warmup_steps = 8;
  PlainLoop plain;
  plain.optimizer = make_custom("rmsprop", plain.weights());
  plain.before_update = [&](std::int64_t step) {
    plain.optimizer->param_groups()[0].options().set_lr(0.1 * static_cast<double>(step) / 8);
    plain.optimizer->param_groups()[1].options().set_lr(0.03 * static_cast<double>(step) / 8);
  };
  check_close(fit(given), plain.run(given));
}

TEST_CASE("validation and the final weights have the moving average, which resumes exactly", "[.updates]") {
  const std::string mode = GENERATE("plain", "sharded", "fused", "bf16", "fp16", "graph");
  CAPTURE(mode);
  Case given{options_in("average-" + mode)};
  const double tolerance = choose_mode(mode, given.options);
  given.options.ema_decay = 0.7;
  given.options.max_steps = 8;
  const Outcome ours = fit(given);
  check_close(ours, PlainLoop().run(given), tolerance);
  CHECK(distance(read(given.options.run_dir / "best.safetensors"), ours.weights) == 0);
  CHECK(distance(fit_in_two_parts(given).weights, ours.weights) == 0);
}

TEST_CASE("switching the average off goes on from the weights that were trained", "[.updates]") {
  Case given{options_in("average-off")};
  given.options.max_steps = 3;
  given.options.ema_decay = 0.7;
  fit(given);
  given.options = options_in("average-off");
  given.options.accept_change = {"ema-decay"};
  check_close(fit(given), PlainLoop().run(given));
}

TEST_CASE("on_gradients sees the gradients of the mean loss, and may change them", "[.updates]") {
  const std::string mode = GENERATE("plain", "sharded", "fused", "bf16", "fp16");
  CAPTURE(mode);
  Case given{options_in("gradients-" + mode)};
  const double tolerance = choose_mode(mode, given.options);
  given.options.micro_batch = 2;
  given.options.clip_norm = mode == "fused" ? 0 : 0.5;
  std::map<std::int64_t, Tensors> seen;
  given.prepare = [&](Trainer& trainer) {
    trainer.on_gradients([&](std::int64_t step, const Trainer::NamedTensors& gradients) {
      for (const auto& gradient : gradients) seen[step][gradient.key()] = gradient->cpu().clone();
      gradients["embed.weight"].mul_(0.25);
      CHECK(same_on_all_ranks(torch::randn({3}, group().device())));
    });
  };
  const Outcome ours = fit(given);
  PlainLoop plain;
  plain.before_update = [&](std::int64_t step) {
    Tensors expected;
    for (const auto& weight : plain.weights()) expected[weight.key()] = weight->grad();
    CHECK(seen.at(step).size() == expected.size());
    CHECK(distance(seen.at(step), expected) < 2 * tolerance);
    plain.model.embed->weight.grad().mul_(0.25);
  };
  check_close(ours, plain.run(given), tolerance);
}

TEST_CASE("a step that overflows in fp16 reaches neither on_gradients nor a custom optimizer", "[.updates]") {
  const auto model = std::make_shared<Model>();
  TrainerOptions options = options_in("overflow");
  options.precision = "fp16";
  options.max_steps = 1;
  const auto large_loss = [&](const Batch& batch) { return Loss(model->loss(batch).sum * 1e6, 1.0); };
  Trainer trainer(group(), model, large_loss, options);
  trainer.set_optimizer("rmsprop", std::bind_front(make_custom, "rmsprop"));
  trainer.on_gradients([](std::int64_t, const Trainer::NamedTensors&) { FAIL("it was called"); });
  trainer.fit(rows());
  CHECK(distance(copy_of(*model), copy_of(Model())) == 0);
}

TEST_CASE("ragged batches train and validate as whole ones do", "[.updates]") {
  const int micro_batch = GENERATE(0, 2);
  Case given{.options = options_in("ragged-" + std::to_string(micro_batch)), .data = std::make_shared<Chains>()};
  given.options.micro_batch = micro_batch;
  given.options.graph = micro_batch > 0;  // it must notice that the shapes change
  check_close(fit(given), PlainLoop().run(given));
}

TEST_CASE("a tied weight is in the first group that matches any of its names", "[.updates]") {
  Case given{options_in("tied")};
  given.options.groups = {{"head.*", 0.25}, {"*.weight", 1}};
  PlainLoop plain;
  plain.before_update = [&](std::int64_t) { plain.model.embed->weight.grad().mul_(0.25); };
  check_close(fit(given), plain.run(given));
}

TEST_CASE("skipped frozen weights stay where they are, and are in no file", "[.updates]") {
  Case given = with_skipped_frozen("frozen");
  const void* address = nullptr;
  Tensor frozen;
  given.prepare_model = [&, freeze = given.prepare_model](Model& model) {
    freeze(model);
    frozen = model.embed->weight;
  };
  given.prepare = [&](Trainer&) { address = frozen.const_data_ptr(); };
  const Outcome ours = fit(given);
  CHECK(frozen.const_data_ptr() == address);
  check_close(ours, PlainLoop().run(given));
  CHECK(ours.weights.size() == Model().parameters().size() - 2);
  CHECK(distance(fit_in_two_parts(given).weights, ours.weights) == 0);
  Model later;
  given.prepare_model(later);
  gputrain::load_weights(later, "frozen/model.safetensors");
  CHECK(distance(ours.weights, copy_of(later)) == 0);
}

TEST_CASE("runs are begun for another number of ranks", "[.updates-begun]") {
  Case given = handed_over(GENERATE("rmsprop", "orthogonal", "average"));
  given.options.max_steps = 3;
  CHECK(fit(given).steps_made == 3);
}

TEST_CASE("runs of another number of ranks go on", "[.updates-resumed]") {
  const std::string name = GENERATE("rmsprop", "orthogonal", "average");
  const Case given = handed_over(name);
  const Outcome ours = fit(given);
  CHECK(ours.steps_made == 3);
  check_close(ours, name == "average" ? PlainLoop().run(given) : plain_custom(name, given));
}

}  // namespace small_fit

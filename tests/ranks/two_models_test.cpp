// Programs with two DataParallel objects or two losses, against plain LibTorch on the whole batch, in float64.
#include <catch2/generators/catch_generators.hpp>

#include "warnings.h"

namespace {

using torch::Tensor;

/// A model with its optimizer, either wrapped or as plain LibTorch has it.
struct Learner {
  Learner(int seed, bool wrapped, bool adam = false) : model((torch::manual_seed(seed), torch::nn::Linear(4, 4))) {
    model->to(group().device(), torch::kFloat64);
    if (wrapped) parallel.emplace(group(), model.ptr());
    if (adam) optimizer = std::make_unique<torch::optim::Adam>(model->parameters(), 0.1);
    if (!adam)
      optimizer = std::make_unique<torch::optim::SGD>(model->parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
  }

  Tensor operator()(const Tensor& x) { return model(x).tanh(); }
  Tensor rows(const Tensor& batch) const { return parallel ? group().share_of(batch) : batch.to(group().device()); }
  static gputrain::Loss loss_of(const Tensor& output) {
    return output.size(0) == 0 ? gputrain::Loss() : gputrain::Loss(output.exp().sum(), output.size(0));
  }
  void backward(const Tensor& output) {
    if (parallel) parallel->backward(loss_of(output));
    if (!parallel) (output.exp().sum() / output.size(0)).backward();
  }
  /// Only plain LibTorch needs it.
  void clear() {
    if (!parallel) optimizer->zero_grad();
  }

  torch::nn::Linear model;
  std::optional<gputrain::DataParallel> parallel;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

/// Trains two models for three steps in both ways, compares the weights, and returns the warnings.
std::string compare_with_plain(const std::function<void(Learner&, Learner&, const Tensor&, int)>& step) {
  // With one sample, every other rank has none.
  const std::int64_t samples = GENERATE(1, 7);
  // Adam's updates show in the weights' version counters, and SGD's do not.
  const bool adam = GENERATE(false, true);
  const auto train = [&](bool wrapped) {
    Learner first(1, wrapped, adam), second(2, wrapped, adam);
    for (int number = 0; number < 3; ++number)
      step(first, second, first.rows(torch::randn({samples, 4}, torch::kFloat64)), number);
    return torch::cat({first.model->weight.flatten(), second.model->weight.flatten(), second.model->bias});
  };
  Tensor found;
  const std::string warnings = errors_of([&] { found = train(true); });
  REQUIRE(close(found, train(false), 1e-10));
  return warnings;
}

}  // namespace

TEST_CASE("one loss through two wrappers trains both, whichever is given it") {
  const bool to_encoder = GENERATE(true, false), accumulates = GENERATE(true, false);
  REQUIRE(compare_with_plain([&](Learner& encoder, Learner& decoder, const Tensor& x, int) {
            encoder.clear(), decoder.clear();
            Learner& given = to_encoder ? encoder : decoder;
            const std::int64_t cut = given.parallel && accumulates ? x.size(0) / 2 : 0;
            if (cut > 0) given.parallel->accumulate(Learner::loss_of(decoder(encoder(x.slice(0, 0, cut)))));
            given.backward(decoder(encoder(x.slice(0, cut))));
            encoder.optimizer->step(), decoder.optimizer->step();
          }).empty());
}

TEST_CASE("a model that the loss no longer reaches does not keep the last step's gradient") {
  REQUIRE(compare_with_plain([&](Learner& encoder, Learner& decoder, const Tensor& x, int step) {
            encoder.clear(), decoder.clear();
            encoder.backward(step == 1 ? encoder(x) : decoder(encoder(x)));
            encoder.optimizer->step(), decoder.optimizer->step();
          }).empty());
}

TEST_CASE("a generator's loss passes through the critic, and does not train it") {
  const bool freezes = GENERATE(false, true), steps_last = GENERATE(false, true), detaches = GENERATE(false, true);
  REQUIRE(compare_with_plain([&](Learner& generator, Learner& critic, const Tensor& x, int) {
            const auto freeze = [&](bool on) {
              for (const Tensor& weight : critic.model->parameters()) weight.set_requires_grad(!on);
            };
            generator.clear();
            freeze(freezes);
            generator.backward(-critic(generator(x)));
            freeze(false);
            if (!steps_last) generator.optimizer->step();
            critic.clear();
            critic.backward(critic(detaches || steps_last ? generator(x).detach() : generator(x)) - critic(x));
            if (steps_last) generator.optimizer->step();
            critic.optimizer->step();
          }).empty());
}

TEST_CASE("a loss that reaches a model before its optimizer's step is added, with a warning") {
  const std::string warnings = compare_with_plain([&](Learner& generator, Learner& critic, const Tensor& x, int) {
    generator.clear(), critic.clear();
    critic.backward(critic(x));
    generator.backward(-critic(generator(x)));
    critic.optimizer->step(), generator.optimizer->step();
  });
  REQUIRE(says(warnings, "the two are added"));
}

TEST_CASE("a loss that reaches a model between its micro-batches gets a warning") {
  Learner first(1, true), second(2, true);
  const Tensor x = first.rows(torch::randn({7, 4}, torch::kFloat64));
  second.parallel->accumulate(Learner::loss_of(second(x)));
  REQUIRE(says(errors_of([&] { first.backward(second(first(x))); }), "between its `accumulate` and its `backward`"));
}

TEST_CASE("a second backward replaces the first, and warns once unless the program has dealt with the first") {
  const std::string between = GENERATE("nothing", "step", "zero_grad", "zeros", "data");
  CAPTURE(between);
  Learner learner(1, true, GENERATE(false, true));
  const Tensor x = learner.rows(torch::randn({7, 4}, torch::kFloat64)), weight = learner.model->weight;
  const std::string warnings = errors_of([&] {
    for (int call = 0; call < 4; ++call) {
      learner.backward(learner(x));
      if (between == "step") learner.optimizer->step();
      if (between == "zero_grad" || between == "zeros") learner.optimizer->zero_grad(between == "zero_grad");
      if (between == "data") weight.data().sub_(weight.grad(), 1e-3);
    }
  });
  if (between != "nothing") {
    REQUIRE(warnings.empty());
    return;
  }
  REQUIRE(says(warnings, "the earlier loss is lost"));
  REQUIRE(warnings.find("warning") == warnings.rfind("warning"));
  Learner plain(1, false);
  plain.backward(plain(plain.rows(torch::randn({7, 4}, torch::kFloat64))));
  REQUIRE(close(weight.grad(), plain.model->weight.grad(), 1e-12));
}

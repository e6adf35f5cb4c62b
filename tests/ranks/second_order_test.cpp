// A gradient penalty on the ranks' shares, against plain LibTorch on the whole batch, in float64.
#include <catch2/generators/catch_generators.hpp>

#include "ranks.h"

namespace {

using torch::Tensor;

/// `Norm` is LibTorch's batch norm or ours. `shared` is used before the recomputed part, in it and after it.
template <typename Norm>
struct Critic : torch::nn::Module {
  torch::nn::Conv2d shared = register_module("shared", torch::nn::Conv2d(3, 3, 1));
  Norm first = register_module("first", Norm(3));
  Norm second = register_module("second", Norm(torch::nn::BatchNormOptions(3).affine(false)));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(2, 2));
  Tensor shift = register_parameter("shift", torch::randn({3, 1, 1}));

  Critic() {
    first->weight.data().normal_();
    first->bias.data().normal_();
    to(torch::kFloat64);
    for (Norm norm : {first, second}) norm->running_var.fill_(1);
  }

  Tensor forward(const Tensor& input, int depth) {
    const auto wrapped = [&](bool again, const auto& part, const Tensor& x) {
      return again ? gputrain::recompute(*this, part, x) : part(x);
    };
    // The transposition gives batch norm an input with gaps.
    const auto inner = [this](const Tensor& x) { return second(shared(x).transpose(2, 3)).tanh() + shift; };
    const auto outer = [=, this](const Tensor& x) { return wrapped(depth > 1, inner, first(x).tanh()); };
    return shared(wrapped(depth > 0, outer, shared(input))).sin();
  }

  /// The sum of the outputs, and of the squares of its derivatives up to `order`, less one.
  Tensor penalised_loss(const Tensor& samples, int depth, int order) {
    const Tensor input = samples.clone().requires_grad_();
    Tensor term = forward(input, depth).sum(), loss = term;
    for (int done = 1; done < order; ++done) {
      term = torch::autograd::grad({term}, {input}, {}, true, true)[0].square().sum();
      loss = loss + term;
    }
    return loss;
  }
};

}  // namespace

TEST_CASE("derivatives of higher order through recompute and synchronised batch norm are plain LibTorch's") {
  // With one sample, every other rank has none.
  const std::int64_t samples = GENERATE(1, 7);
  const auto [depth, order] = GENERATE(table<int, int>({{0, 2}, {1, 2}, {2, 2}, {2, 1}}));
  CAPTURE(samples, depth, order);
  torch::manual_seed(0);
  Critic<torch::nn::BatchNorm2d> plain;
  torch::manual_seed(0);
  const auto model = std::make_shared<Critic<gputrain::BatchNorm>>();
  gputrain::DataParallel parallel(group(), model, {.sync_batch_norm = true});
  // On one rank too, where DataParallel leaves it to LibTorch.
  for (auto norm : {model->first, model->second}) norm->synchronize([](Tensor& sums) { group().all_reduce(sums); });

  const Tensor batch = torch::randn({samples, 3, 3, 2}, torch::kFloat64);
  (plain.penalised_loss(batch, 0, order) / samples).backward();
  const Tensor share = group().share_of(batch);
  parallel.backward({model->penalised_loss(share, depth, order), static_cast<double>(share.size(0))});
  REQUIRE(plain.shared->weight.grad().abs().max().item<double>() > 0.01);
  for (const auto& item : plain.named_parameters()) {
    CAPTURE(item.key());
    const Tensor gradient = model->named_parameters()[item.key()].grad();
    REQUIRE(gradient.defined() == item->grad().defined());
    if (gradient.defined()) REQUIRE(close(gradient, item->grad(), 1e-9));
  }
  REQUIRE(close(model->first->running_mean, plain.first->running_mean, 1e-9));
  REQUIRE(model->second->num_batches_tracked.item<int>() == 1);
}

// LibTorch's own batch norm takes its statistics for constants from the third derivative on, so it is no reference.
TEST_CASE("the third derivative through recompute and synchronised batch norm is that of finite differences") {
  torch::manual_seed(0);
  const auto model = std::make_shared<Critic<gputrain::BatchNorm>>();
  gputrain::DataParallel parallel(group(), model);
  for (auto norm : {model->first, model->second}) norm->synchronize([](Tensor& sums) { group().all_reduce(sums); });
  const Tensor share = group().share_of(torch::randn({5, 3, 3, 2}, torch::kFloat64));
  parallel.backward({model->penalised_loss(share, 1, 3), 1.0 / group().size()});

  const auto loss_after = [&](double change) {
    model->first->weight.data()[0] += change;
    const Tensor loss = model->penalised_loss(share, 0, 3).detach();
    group().all_reduce(loss);
    return loss;
  };
  constexpr double kChange = 1e-6;
  const Tensor above = loss_after(kChange), below = loss_after(-2 * kChange);
  REQUIRE(close(model->first->weight.grad()[0], (above - below) / (2 * kChange), 1e-6));
}

TEST_CASE("a penalty on the weights' gradients passes through recompute, with dropout and an input that needs none") {
  const auto gradient = [](bool again) {
    torch::manual_seed(0);
    // That does not reach the simulated accelerator's generator.
    at::Generator(at::globalContext().defaultGenerator(group().device())).set_current_seed(0);
    torch::nn::Sequential model(torch::nn::Linear(4, 6), torch::nn::Dropout(0.5), torch::nn::Tanh(),
                                torch::nn::Linear(6, 1));
    model->to(group().device(), torch::kFloat64);
    model[0]->parameters()[1].set_requires_grad(false);
    const Tensor weight = model->parameters()[0], last_bias = model->parameters()[3];
    const Tensor input = torch::randn({5, 4}, torch::kFloat64).to(group().device());
    const auto plain = [&](const Tensor& x) { return model->forward(x); };
    const Tensor output = again ? gputrain::recompute(*model, plain, input) : plain(input);
    const auto first = torch::autograd::grad({output.sum()}, {weight, last_bias}, {}, true, true);
    (first[0].square().sum() + first[1].sum()).backward();
    return weight.grad();
  };
  REQUIRE(gradient(false).abs().max().item<double>() > 0.01);
  REQUIRE(close(gradient(true), gradient(false), 1e-12));
}

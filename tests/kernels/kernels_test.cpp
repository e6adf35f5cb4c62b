// Each kernel against the stock operator, which gets the same bfloat16 values in float64.
#include "gputrain/kernels/kernels.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <torch/torch.h>

#include "gputrain/core/error.h"
#include "gputrain/kernels/gradient_hook.h"
#include "support/autocast.h"

namespace kernels = gputrain::kernels;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

namespace {

Tensor random_bf16(torch::IntArrayRef sizes, double mean = 0) {
  const auto format = sizes.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  return torch::empty(sizes, torch::kBFloat16, format).copy_(torch::randn(sizes) + mean).requires_grad_();
}

Tensors in_fp64(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().to(torch::kFloat64).requires_grad_();
  return tensors;
}

/// The output, and the gradient of each source.
Tensors derivatives(const Tensor& output, const Tensors& sources) {
  torch::manual_seed(1);
  const Tensor gradient = torch::randn(output.sizes()).to(torch::kBFloat16).to(output.dtype());
  Tensors result = torch::autograd::grad({output}, sources, {gradient});
  result.insert(result.begin(), output);
  return result;
}

/// Ours may differ by one rounding to bfloat16, and by `slack`.
void check_close(const Tensors& ours, const Tensors& stock, double slack = 2e-3) {
  for (std::size_t i = 0; i < stock.size(); ++i) {
    CAPTURE(i);
    REQUIRE(ours[i].sizes() == stock[i].sizes());
    CHECK(torch::allclose(ours[i].to(torch::kFloat64), stock[i], 1.0 / 256, slack));
  }
}

/// On one thread or on several; also checks that a second run changes no bit.
Tensors on_any_threads(const std::function<Tensor()>& forward, const Tensors& sources) {
  const int threads = at::get_num_threads();
  at::set_num_threads(GENERATE(1, 5));
  const Tensors first = derivatives(forward(), sources);
  Tensors second = derivatives(forward(), sources);
  at::set_num_threads(threads);
  for (std::size_t i = 0; i < first.size(); ++i) CHECK(torch::equal(first[i], second[i]));
  return second;
}

void need_kernels() {
  if (!kernels::enabled()) SKIP("the CPU kernels need a processor with AVX-512 BF16, and no GPUTRAIN_STOCK_KERNELS=1");
}

void need_convolution_kernel() {
  need_kernels();
  if (!in_bf16([] { return kernels::convolve(torch::ones({4, 2}), torch::ones({2, 2}), {}, {}); }).defined()) {
    SKIP("the CPU convolution kernel is not used on a processor with AMX");
  }
}

}  // namespace

TEST_CASE("a gradient is written to its view, and a second use of the weight does not overwrite it", "[kernels]") {
  need_convolution_kernel();
  const int uses = GENERATE(1, 2);
  const Tensor input = random_bf16({8, 32}), weight = random_bf16({32, 32}), view = torch::zeros_like(weight);
  const auto gradient = [&] {
    Tensor x = input;
    for (int use = 0; use < uses; ++use) x = in_bf16([&] { return kernels::convolve(x, weight, {}, {}); });
    x.sum().backward();
    return std::exchange(weight.mutable_grad(), {});
  };
  const Tensor expected = gradient();
  torch::autograd::impl::set_post_acc_grad_hooks(weight, std::make_unique<kernels::GradientHook>([] {}));
  kernels::GradientHook::of(weight)->view = view;
  const Tensor found = gradient();
  CHECK(torch::equal(found, expected));
  CHECK((uses == 2 || found.is_set_to(view)));
}

TEST_CASE("the convolution kernel has the stock output and gradients", "[kernels]") {
  need_convolution_kernel();
  struct Case {
    std::int64_t images, from, to, height, width, taps, stride, padding;
  };
  const Case c =
      GENERATE(Case{5, 1, 32, 9, 12, 3, 1, 1}, Case{4, 3, 64, 17, 14, 7, 2, 3}, Case{7, 32, 64, 14, 13, 3, 1, 1},
               Case{9, 64, 128, 1, 1, 3, 1, 1}, Case{6, 64, 80, 2, 2, 3, 2, 1}, Case{3, 128, 48, 7, 7, 1, 2, 0},
               Case{1, 70, 300, 31, 29, 1, 1, 0}, Case{3, 21, 7, 5, 4, 3, 2, 0}, Case{3, 320, 130, 3, 3, 3, 1, 1},
               Case{803, 4, 18, 2, 3, 3, 1, 1}, Case{4, 10, 40, 26, 27, 3, 1, 1}, Case{7, 64, 20, 25, 23, 3, 1, 1},
               Case{5, 128, 18, 41, 38, 3, 2, 1}, Case{6, 192, 530, 29, 30, 1, 2, 0}, Case{603, 64, 6, 2, 3, 3, 1, 1},
               Case{3, 128, 34, 31, 29, 1, 1, 0});
  CAPTURE(c.images, c.from, c.to, c.height, c.taps);
  torch::manual_seed(0);
  const Tensors x{random_bf16({c.images, c.from, c.height, c.width}), random_bf16({c.to, c.from, c.taps, c.taps}),
                  random_bf16({c.to})};
  const Tensors y = in_fp64(x);
  const auto ours = [&] { return in_bf16([&] { return kernels::convolve(x[0], x[1], x[2], {c.stride, c.padding}); }); };
  check_close(on_any_threads(ours, x), derivatives(torch::conv2d(y[0], y[1], y[2], c.stride, c.padding), y));
}

TEST_CASE("the gradient of what bypasses a convolution is added to its input's", "[kernels]") {
  need_convolution_kernel();
  const auto [channels, taps] = GENERATE(table<int, int>({{64, 3}, {150, 1}, {21, 3}}));
  torch::manual_seed(0);
  const Tensors x{random_bf16({7, channels, 30, 9}), random_bf16({32, channels, taps, taps})};
  const Tensors y = in_fp64(x);
  Tensor skip;
  const auto ours = [&] {
    skip = x[0];
    const Tensor output =
        in_bf16([&] { return kernels::convolve(x[0], x[1], {}, {.padding = taps / 2, .bypass = &skip}); });
    return torch::cat({output, skip}, 1);
  };
  const Tensors found = on_any_threads(ours, x);
  // An odd number of channels is padded, so that the input has no alias.
  REQUIRE(skip.is_same(x[0]) == (channels % 2 == 1));
  if (skip.is_same(x[0])) {
    const Tensor plain = in_bf16([&] { return kernels::convolve(x[0], x[1], {}, {.padding = taps / 2}); });
    check_close(found, in_fp64(derivatives(torch::cat({plain, x[0]}, 1), x)));
  } else {
    check_close(found, derivatives(torch::cat({torch::conv2d(y[0], y[1], {}, 1, taps / 2), y[0]}, 1), y));
  }
}

TEST_CASE("the linear kernel has the stock output and gradients", "[kernels]") {
  need_convolution_kernel();
  const auto [rows, from, to] = GENERATE(table<int, int, int>({{64, 784, 512}, {13, 33, 5}, {3, 1, 1}, {901, 16, 10}}));
  const bool relu = GENERATE(false, true);
  CAPTURE(rows, from, to, relu);
  torch::manual_seed(0);
  const Tensors x{random_bf16({rows, from}), random_bf16({to, from}), random_bf16({to})};
  const Tensors y = in_fp64(x);
  const Tensor stock = torch::linear(y[0], y[1], y[2]);
  const auto ours = [&] { return in_bf16([&] { return kernels::convolve(x[0], x[1], x[2], {.relu = relu}); }); };
  check_close(on_any_threads(ours, x), derivatives(relu ? stock.relu() : stock, y));
}

TEST_CASE("the kernel for a grey first layer has the stock output and gradients", "[kernels]") {
  need_kernels();
  const auto [images, height, width] = GENERATE(table<int, int, int>({{5, 9, 12}, {1, 2, 3}}));
  torch::manual_seed(0);
  const Tensor input = random_bf16({images, 1, height, width}).detach();
  const Tensors x{random_bf16({32, 1, 3, 3}), random_bf16({32})};
  const Tensors y = in_fp64(x);
  const Tensor stock = torch::max_pool2d(torch::conv2d(input.to(torch::kFloat64), y[0], y[1], 1, 1).relu(), 2);
  const auto ours = [&] { return in_bf16([&] { return kernels::grey_stage(input, x[0], x[1]); }); };
  check_close(on_any_threads(ours, x), derivatives(stock, y));
}

TEST_CASE("the batch-norm kernel has the stock output, gradients and statistics", "[kernels]") {
  need_kernels();
  const auto [images, channels, side] = GENERATE(table<int, int, int>({{5, 48, 11}, {9, 512, 1}, {3, 1024, 32}}));
  const auto [add, relu] = GENERATE(table<bool, bool>({{false, false}, {false, true}, {true, true}}));
  CAPTURE(channels, add, relu);
  torch::manual_seed(0);
  const auto options = torch::nn::BatchNormOptions(channels).momentum(add ? std::optional(0.1) : std::nullopt);
  torch::nn::BatchNorm2d layer(options), stock(options);
  stock->to(torch::kFloat64);
  stock->running_var.fill_(1);
  stock->weight.data().copy_(layer->weight.data().normal_());
  stock->bias.data().copy_(layer->bias.data().normal_());
  // A mean far from zero would expose a variance taken from raw moments.
  Tensors x{random_bf16({images, channels, side, side}, 40)};
  if (add) x.push_back(random_bf16(x[0].sizes()));
  Tensors y = in_fp64(x);
  x.insert(x.end(), {layer->weight, layer->bias});
  y.insert(y.end(), {stock->weight, stock->bias});

  stock(y[0]);
  const Tensor sum = add ? stock(y[0]) + y[1] : stock(y[0]);
  const auto ours = [&] { return kernels::normalize(*layer, x[0], add ? x[1] : Tensor(), relu); };
  check_close(on_any_threads(ours, x), derivatives(relu ? sum.relu() : sum, y));
  CHECK(torch::allclose(layer->running_mean.to(torch::kFloat64), stock->running_mean, 1e-5));
  CHECK(torch::allclose(layer->running_var.to(torch::kFloat64), stock->running_var, 1e-5));
  CHECK(layer->num_batches_tracked.item<int>() == 2);
}

TEST_CASE("the pooling kernel has the stock output and gradient", "[kernels]") {
  need_kernels();
  const auto window = GENERATE(kernels::Window{2, 2, 0}, kernels::Window{3, 2, 1});
  torch::manual_seed(0);
  const Tensors x{random_bf16({3, 64, 9, 12})};
  const Tensors y = in_fp64(x);
  // Overlapping windows round after each addition.
  check_close(on_any_threads([&] { return kernels::relu_pool(x[0], window); }, x),
              derivatives(torch::max_pool2d(y[0].relu(), window.size, window.stride, window.padding), y),
              window.size > window.stride ? 2e-2 : 0);
}

TEST_CASE("the kernels hide no NaN", "[kernels]") {
  need_kernels();
  const Tensor input = random_bf16({4, 32, 2, 2}).detach();
  input.view(torch::kInt16)[0][0][0][0] = GENERATE(0x7fc0, -0x40);
  CHECK(kernels::relu_pool(input, {}).isnan().sum().item<int>() == 1);
  const auto grey = [&] {
    return kernels::grey_stage(input.narrow(1, 0, 1), torch::ones({16, 1, 3, 3}), torch::ones({16}));
  };
  CHECK(in_bf16(grey).isnan().sum().item<int>() == 16);
  CHECK(kernels::normalize(*torch::nn::BatchNorm2d(32), input, {}, true).isnan().sum().item<int>() == 16);
}

TEST_CASE("the kernels refuse a second derivative", "[kernels]") {
  need_kernels();
  const Tensor input = random_bf16({4, 32, 2, 2});
  const auto check_refuses = [](const Tensor& output, const Tensor& source) {
    CHECK_THROWS_AS(torch::autograd::grad({output.sum()}, {source}, {}, true, true), gputrain::InputError);
  };
  check_refuses(kernels::relu_pool(input, {}), input);
  check_refuses(kernels::normalize(*torch::nn::BatchNorm2d(32), input, {}, true), input);
  const Tensor weight = random_bf16({16, 1, 3, 3}), grey = random_bf16({4, 1, 2, 2}).detach();
  check_refuses(in_bf16([&] { return kernels::grey_stage(grey, weight, torch::ones({16})); }), weight);
  need_convolution_kernel();
  check_refuses(in_bf16([&] { return kernels::convolve(input, random_bf16({16, 32, 1, 1}), {}, {}); }), input);
}

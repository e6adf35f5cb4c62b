#include "gputrain/language/rotary.h"

#include <numbers>
#include <torch/csrc/autograd/custom_function.h>

#include "gputrain/language/first_order.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr double kTurn = 2 * std::numbers::pi;

// For each pair, 1 where its frequency stays and 0 where it is divided by the factor.
Tensor unscaled_share(const RotaryConfig& config, const Tensor& frequencies) {
  if (config.scaling == RotaryConfig::Scaling::llama3) {
    const Tensor turns = frequencies * (config.original_positions / kTurn);
    if (config.high_freq_factor <= config.low_freq_factor) return (turns >= config.low_freq_factor).to(torch::kFloat32);
    return ((turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)).clamp(0, 1);
  }
  const auto pairs = static_cast<double>(frequencies.numel());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(config.original_positions / (turns * kTurn)) / std::log(config.theta);
  };
  const double fast = pair_with(config.beta_fast), slow = pair_with(config.beta_slow);
  const double low = std::max(config.truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(config.truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  return 1 - ((torch::arange(pairs) - low) / (high == low ? 1e-3 : high - low)).clamp(0, 1);
}

// Value i pairs with value i + half.
Tensor rotate(const Tensor& heads, const Tensor& cos, const Tensor& sin, int direction) {
  Tensor result = heads * cos;
  const auto from = heads.chunk(2, -1), to = result.chunk(2, -1);
  to[0].addcmul_(from[1], sin, -direction);
  to[1].addcmul_(from[0], sin, direction);
  return result;
}

struct Rotate : torch::autograd::Function<Rotate> {
  static Tensor forward(AutogradContext* context, const Tensor& heads, const Tensor& cos, const Tensor& sin) {
    context->save_for_backward({cos, sin});
    return rotate(heads, cos, sin, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    require_first_order();
    const variable_list saved = context->get_saved_variables();
    return {rotate(gradients[0], saved[0], saved[1], -1), {}, {}};
  }
};

}  // namespace

Tensor rotary_frequencies(const RotaryConfig& config, std::int64_t head_size) {
  // In float32 throughout, since the models were trained with that rounding.
  Tensor frequencies = 1.0 / torch::pow(config.theta, torch::arange(0, head_size, 2, torch::kFloat32) / head_size);
  if (config.scaling == RotaryConfig::Scaling::none) return frequencies;
  if (config.scaling == RotaryConfig::Scaling::linear) return frequencies / config.factor;
  return torch::lerp(frequencies / config.factor, frequencies, unscaled_share(config, frequencies));
}

Rotation::Rotation(const Tensor& frequencies, double attention_factor, const Tensor& positions, torch::Dtype dtype) {
  const Tensor angles = positions.view({-1, 1, 1}) * frequencies;
  const Tensor cos = (angles.cos() * attention_factor).to(dtype);
  cos_ = torch::cat({cos, cos}, -1);
  sin_ = (angles.sin() * attention_factor).to(dtype);
}

Tensor Rotation::operator()(const Tensor& heads) const { return Rotate::apply(heads, cos_, sin_); }

}  // namespace gputrain::language

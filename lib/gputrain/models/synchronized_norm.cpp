#include "gputrain/models/synchronized_norm.h"

#include <ATen/OpMathType.h>

#include "gputrain/kernels/saved_value.h"
#include "gputrain/models/synchronized_passes.h"

namespace gputrain::models {
namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Statistics {
  Tensor count, mean, variance;
};

// Ranks exchange raw moments, which one sum can merge. In float64 their difference keeps its digits.
Statistics statistics_of_all_ranks(const Tensor& input, double eps, const SumOverRanks& sum) {
  Tensor moments = torch::empty({3, input.size(1)}, input.options().dtype(torch::kFloat64));
  if (input.numel() > 0) {
    const auto [mean, variance] = norm_passes_for(input).statistics(input, eps);
    moments[0].fill_(1);
    moments[1].copy_(mean);
    moments[2].copy_(variance).addcmul_(moments[1], moments[1]);
    moments *= input.numel() / input.size(1);
  } else {
    moments.zero_();
  }
  sum(moments);
  const Tensor count = moments[0][0].clamp_min(1);
  const Tensor means = moments / count;
  return {count, means[1], at::addcmul(means[2], means[1], means[1], -1).clamp_min_(0)};
}

void update_running_statistics(torch::nn::BatchNorm2dImpl& layer, const Statistics& batch) {
  layer.num_batches_tracked += 1;
  const Tensor unbiased = batch.variance * (batch.count / (batch.count - 1).clamp_min_(1));
  for (const auto& [running, value] : {std::pair(layer.running_mean, batch.mean), {layer.running_var, unbiased}}) {
    if (const auto& momentum = layer.options.momentum()) {
      running.add_(value - running, *momentum);
    } else {
      running.add_((value - running) / layer.num_batches_tracked);
    }
  }
}

Tensor in_one_piece(const Tensor& images) {
  return images.is_contiguous(at::MemoryFormat::ChannelsLast) ? images : images.contiguous();
}

// The loss is the sum of all ranks' losses, so the gradient of a sum over the ranks is summed over them too.
struct DifferentiableSum : torch::autograd::Function<DifferentiableSum> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const SumOverRanks& sum) {
    kernels::save_value(context, sum);
    Tensor sums = values.to(torch::kFloat64, false, /*copy=*/true, at::MemoryFormat::Contiguous);
    sum(sums);
    return sums.to(values.dtype());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {apply(gradients[0], kernels::saved_value<SumOverRanks>(context)), {}};
  }
};

struct NormSettings {
  SumOverRanks sum;
  double eps = 0;
};

/// The gradients of input, weight and bias in operators that autograd can follow, for a derivative of higher order. The
/// statistics are computed again, since they too depend on the input. A rank without samples takes the same path.
variable_list differentiable_gradients(const Tensor& input, const Tensor& weight, const Tensor& count,
                                       const Tensor& output_gradient, const NormSettings& settings) {
  const auto own_sum = [](const Tensor& values) { return values.sum({0, 2, 3}, /*keepdim=*/true); };
  const auto mean = [&](const Tensor& own) { return DifferentiableSum::apply(own, settings.sum) / count; };
  const Tensor wide = input.to(weight.dtype()), gradient = output_gradient.to(weight.dtype());
  const Tensor centred = wide - mean(own_sum(wide));
  const Tensor inverse_deviation = (mean(own_sum(centred.square())) + settings.eps).rsqrt();
  const Tensor normalized = centred * inverse_deviation;
  const Tensor of_weight = own_sum(gradient * normalized), of_bias = own_sum(gradient);
  const Tensor means = mean(torch::stack({of_weight, of_bias}));
  const Tensor of_input =
      (gradient - means[1] - normalized * means[0]) * inverse_deviation * weight.view({1, -1, 1, 1});
  return {of_input, of_weight.flatten(), of_bias.flatten(), {}, {}};
}

struct SynchronizedNorm : torch::autograd::Function<SynchronizedNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight, const Tensor& bias,
                        torch::nn::BatchNorm2dImpl* layer, const SumOverRanks& sum) {
    const double eps = layer->options.eps();
    const Statistics batch = statistics_of_all_ranks(input, eps, sum);
    if (layer->options.track_running_stats()) update_running_statistics(*layer, batch);
    const torch::Dtype wide = weight.scalar_type();
    const Normalized normalized{input, batch.mean.to(wide), (batch.variance + eps).rsqrt_().to(wide), weight};
    context->save_for_backward({input, normalized.mean, normalized.inverse_deviation, normalized.weight, batch.count});
    kernels::save_value(context, NormSettings{sum, eps});
    if (input.numel() == 0) return torch::empty_like(input);
    return norm_passes_for(input).normalize(normalized, bias.to(wide), eps);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Normalized normalized{saved[0], saved[1], saved[2], saved[3]};
    const auto& settings = kernels::saved_value<NormSettings>(context);
    if (torch::GradMode::is_enabled())
      return differentiable_gradients(normalized.input, normalized.weight, saved[4], gradients[0], settings);
    const SumOverRanks& sum = settings.sum;
    if (normalized.input.numel() == 0) {
      Tensor nothing = torch::zeros({2, normalized.mean.size(0)}, normalized.mean.options().dtype(torch::kFloat64));
      sum(nothing);
      return {gradients[0], torch::zeros_like(normalized.mean), torch::zeros_like(normalized.mean), {}, {}};
    }
    const NormPasses& passes = norm_passes_for(normalized.input);
    const Tensor gradient = in_one_piece(gradients[0]);
    const GradientSums own = passes.sum_gradient(normalized, gradient);
    Tensor sums = torch::stack({own.plain, own.centred}).to(torch::kFloat64);
    sum(sums);
    sums = sums.to(normalized.mean.dtype());
    return {passes.input_gradient(normalized, gradient, {sums[0], sums[1]}, saved[4]),
            own.centred * normalized.inverse_deviation,
            own.plain,
            {},
            {}};
  }
};

}  // namespace

Tensor synchronized_norm(torch::nn::BatchNorm2dImpl& layer, const Tensor& input, const SumOverRanks& sum) {
  // Converted out here, where autograd sees it, so that what the backward pass gets has its history.
  const torch::Dtype wide = at::toOpMathType(input.scalar_type());
  const bool affine = layer.options.affine();
  const Tensor weight = affine ? layer.weight.to(wide) : torch::ones({input.size(1)}, input.options().dtype(wide));
  return SynchronizedNorm::apply(in_one_piece(input), weight, affine ? layer.bias : torch::zeros_like(weight), &layer,
                                 sum);
}

}  // namespace gputrain::models

#include "gputrain/language/head_loss.h"

#include <torch/csrc/autograd/custom_function.h>

#include "gputrain/core/shares.h"
#include "gputrain/language/first_order.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HeadLoss : torch::autograd::Function<HeadLoss> {
  static Tensor forward(AutogradContext* context, const Tensor& hidden, const Tensor& stored, const Tensor& targets,
                        bool with_gradients) {
    const Tensor weight = stored.to(hidden.scalar_type());
    const auto wide = hidden.options().dtype(torch::kFloat32);
    const Tensor sum = torch::zeros({}, wide);
    const Tensor to_hidden = with_gradients ? torch::empty_like(hidden) : Tensor();
    const Tensor to_weight = with_gradients && stored.requires_grad() ? torch::zeros(weight.sizes(), wide) : Tensor();
    const std::int64_t rows = hidden.size(0);
    const std::int64_t most = (hidden.is_cpu() ? kLogitsAtOnceOnCpu : kLogitsAtOnceOnGpu) / weight.size(0);
    const std::int64_t chunks = (rows + most - 1) / most;
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto [begin, count] = core::share_of(rows, chunk, chunks);
      const Tensor part = hidden.narrow(0, begin, count), wanted = targets.narrow(0, begin, count).unsqueeze(1);
      Tensor values = part.mm(weight.t());
      const Tensor logarithms = values.log_softmax(1, torch::kFloat32);
      const Tensor picked = logarithms.gather(1, wanted);
      sum.sub_(picked.sum());
      if (!with_gradients) continue;
      // The logits' gradient is their softmax, less 1 at the target.
      at::exp_out(values, logarithms).scatter_(1, wanted, picked.expm1().to(values.scalar_type()));
      to_hidden.narrow(0, begin, count).copy_(values.mm(weight));
      if (!to_weight.defined()) continue;
      part.scalar_type() == torch::kFloat32 ? to_weight.addmm_(values.t(), part) : to_weight.add_(values.t().mm(part));
    }
    context->save_for_backward({to_hidden, to_weight});
    return sum;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    require_first_order();
    const variable_list saved = context->get_saved_variables();
    // In float32, since a loss scale need not fit float16. In place, since the head may be gigabytes.
    const auto scaled = [&](const Tensor& unit) {
      return unit.defined() ? unit.to(torch::kFloat32).mul_(gradients[0]) : unit;
    };
    return {scaled(saved[0]), scaled(saved[1]), {}, {}};
  }
};

}  // namespace

Tensor head_loss(const Tensor& hidden, const Tensor& weight, const Tensor& targets) {
  const bool with_gradients = torch::GradMode::is_enabled() && (hidden.requires_grad() || weight.requires_grad());
  return HeadLoss::apply(hidden, weight, targets, with_gradients);
}

}  // namespace gputrain::language

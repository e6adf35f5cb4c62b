#include "gputrain/language/projection.h"

#include "gputrain/kernels/saved_value.h"
#include "gputrain/language/first_order.h"
#include "gputrain/language/rms_norm.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Autograd takes one flat list. The operands of the first step lead it, and this says what the others are.
struct ProjectionPlan {
  enum class Step { none, norm, gate };
  /// Indices into the list, with 0 for none.
  struct Layer {
    std::size_t weight, bias, a, b;
    /// Its columns of the low-rank values. The layers' A are stacked, so that one product serves them all.
    std::int64_t first, rank;
  };

  Step step;
  double eps;
  double scale;
  std::vector<Layer> layers;

  Tensor stacked_a(at::TensorList tensors) const {
    std::vector<Tensor> all;
    for (const Layer& layer : layers) {
      if (layer.rank > 0) all.push_back(tensors[layer.a]);
    }
    return all.empty() ? Tensor() : (all.size() == 1 ? all[0] : torch::cat(all)).to(tensors[0].scalar_type());
  }
};

struct Project : torch::autograd::Function<Project> {
  using Step = ProjectionPlan::Step;

  static variable_list forward(AutogradContext* context, at::TensorList tensors, const ProjectionPlan& plan) {
    const auto cast = [&](std::size_t index) { return tensors[index].to(tensors[0].scalar_type()); };
    const Tensor input = plan.step == Step::norm   ? RmsNormPasses(tensors[0], tensors[1], plan.eps).output()
                         : plan.step == Step::gate ? at::silu(tensors[0]).mul_(tensors[1])
                                                   : tensors[0];
    const Tensor a = plan.stacked_a(tensors);
    const Tensor low = a.defined() ? input.mm(a.t()).mul_(plan.scale) : Tensor();
    variable_list outputs;
    for (const auto& layer : plan.layers) {
      const Tensor weight = cast(layer.weight).t();
      // The small term goes first, so that 16 bits round the sum only once.
      Tensor output = layer.rank > 0
                          ? low.narrow(1, layer.first, layer.rank).mm(cast(layer.b).t()).addmm_(input, weight)
                          : input.mm(weight);
      outputs.push_back(layer.bias > 0 ? output.add_(cast(layer.bias)) : output);
    }
    variable_list saved = tensors.vec();
    saved.push_back(low);
    context->save_for_backward(std::move(saved));
    kernels::save_value(context, plan);
    return outputs;
  }

  // Fills in the layers' gradients, and returns that of their input if it is wanted.
  static Tensor through_layers(const ProjectionPlan& plan, const variable_list& saved, const Tensor& input,
                               const variable_list& gradients, variable_list& result) {
    const auto cast = [&](std::size_t index) { return saved[index].to(input.scalar_type()); };
    std::vector<Tensor> to_lows;
    for (std::size_t index = 0; index < plan.layers.size(); ++index) {
      const auto& layer = plan.layers[index];
      const Tensor& gradient = gradients[index];
      if (saved[layer.weight].requires_grad()) result[layer.weight] = gradient.t().mm(input);
      if (layer.bias > 0 && saved[layer.bias].requires_grad()) result[layer.bias] = gradient.sum(0);
      if (layer.rank == 0) continue;
      result[layer.b] = gradient.t().mm(saved.back().narrow(1, layer.first, layer.rank));
      to_lows.push_back(gradient.mm(cast(layer.b)));
    }
    Tensor to_low;
    if (!to_lows.empty()) {
      to_low = (to_lows.size() == 1 ? to_lows[0] : torch::cat(to_lows, 1)).mul_(plan.scale);
      const Tensor to_a = to_low.t().mm(input);
      for (const auto& layer : plan.layers) {
        if (layer.rank > 0) result[layer.a] = to_a.narrow(0, layer.first, layer.rank);
      }
    }
    if (!saved[0].requires_grad() && (plan.step == Step::none || !saved[1].requires_grad())) return {};
    Tensor to_input = to_low.defined() ? to_low.mm(plan.stacked_a(saved)) : Tensor();
    for (std::size_t index = 0; index < plan.layers.size(); ++index) {
      const Tensor weight = cast(plan.layers[index].weight);
      to_input = to_input.defined() ? to_input.addmm_(gradients[index], weight) : gradients[index].mm(weight);
    }
    return to_input;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    require_first_order();
    const auto& plan = kernels::saved_value<ProjectionPlan>(context);
    const variable_list saved = context->get_saved_variables();
    variable_list result(saved.size());  // the last is for the plan
    if (plan.step == Step::none) {
      result[0] = through_layers(plan, saved, saved[0], gradients, result);
    } else if (plan.step == Step::norm) {
      const RmsNormPasses norm(saved[0], saved[1], plan.eps);
      const Tensor to_input = through_layers(plan, saved, norm.output(), gradients, result);
      if (to_input.defined()) std::tie(result[0], result[1]) = norm.backward(to_input);
    } else {
      const Tensor activated = at::silu(saved[0]);
      const Tensor to_input = through_layers(plan, saved, activated * saved[1], gradients, result);
      if (!to_input.defined()) return result;
      result[1] = activated.mul_(to_input);
      result[0] = at::silu_backward(to_input.mul_(saved[1]), saved[0]);
    }
    return result;
  }
};

variable_list apply_projections(ProjectionPlan plan, variable_list tensors, const std::vector<Projection>& layers) {
  const auto add = [&](const Tensor& tensor) -> std::size_t {
    if (!tensor.defined()) return 0;
    tensors.push_back(tensor);
    return tensors.size() - 1;
  };
  std::int64_t first = 0;
  for (const Projection& layer : layers) {
    const std::int64_t rank = layer.lora_a.defined() ? layer.lora_a.size(0) : 0;
    plan.layers.push_back({add(layer.weight), add(layer.bias), add(layer.lora_a), add(layer.lora_b), first, rank});
    first += rank;
  }
  return Project::apply(at::TensorList(tensors), plan);
}

}  // namespace

Tensor project(const Tensor& input, const Projection& layer, double lora_scale) {
  return apply_projections({ProjectionPlan::Step::none, 0, lora_scale}, {input}, {layer})[0];
}

std::vector<Tensor> project_normalized(const Tensor& input, const Tensor& norm_weight, double eps,
                                       const std::vector<Projection>& layers, double lora_scale) {
  return apply_projections({ProjectionPlan::Step::norm, eps, lora_scale}, {input, norm_weight}, layers);
}

Tensor project_gated(const Tensor& gate, const Tensor& up, const Projection& layer, double lora_scale) {
  return apply_projections({ProjectionPlan::Step::gate, 0, lora_scale}, {gate, up}, {layer})[0];
}

}  // namespace gputrain::language

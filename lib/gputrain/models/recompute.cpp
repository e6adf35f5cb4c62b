#include "gputrain/models/recompute.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <unordered_set>

#include "gputrain/kernels/saved_value.h"

namespace gputrain {
namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a forward pass on one device depends on, besides its tensors.
class DeviceState {
 public:
  explicit DeviceState(torch::Device device)
      : device_(device),
        autocast_(at::autocast::is_autocast_enabled(device.type())),
        autocast_type_(at::autocast::get_autocast_dtype(device.type())) {
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::scoped_lock lock(generator.mutex());
    random_ = generator.get_state();
  }

  torch::Device device() const { return device_; }

  void restore() const {
    at::autocast::set_autocast_enabled(device_.type(), autocast_);
    at::autocast::set_autocast_dtype(device_.type(), autocast_type_);
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(random_);
  }

 private:
  torch::Device device_;
  bool autocast_;
  torch::ScalarType autocast_type_;
  Tensor random_;
};

struct Segment {
  std::function<Tensor(const Tensor&)> forward;
  std::vector<DeviceState> states;
  std::vector<Tensor> statistics;

  // A cast weight that autocast cached in a pass without gradients would cut the weight off from them.
  Tensor run(const Tensor& input) const {
    const bool caching = at::autocast::is_autocast_cache_enabled();
    const auto restore = c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caching); });
    at::autocast::set_autocast_cache_enabled(false);
    return forward(input);
  }

  Tensor run_again(const Tensor& input) const {
    std::vector<DeviceState> present;
    present.reserve(states.size());
    for (const DeviceState& state : states) present.emplace_back(state.device());
    std::vector<Tensor> values;
    values.reserve(statistics.size());
    for (const Tensor& buffer : statistics) values.push_back(buffer.clone());
    const auto restore = c10::make_scope_exit([&] {
      for (const DeviceState& state : present) state.restore();
      // Behind autograd's back, which would otherwise refuse a backward pass that saved the buffer.
      for (std::size_t i = 0; i < values.size(); ++i) statistics[i].variable_data().copy_(values[i]);
    });
    for (const DeviceState& state : states) state.restore();
    const torch::AutoGradMode with_gradients(true);
    return run(input);
  }
};

/// A function of some inputs and of parameters that it reads by itself. An output may be undefined.
struct Replayable {
  /// Its flag says whether this is a later run, which must record a graph.
  std::function<variable_list(const variable_list& inputs, bool again)> run;
  std::size_t inputs = 0;
};

/// The backward pass of `function`, as a function of the same inputs and then of the outputs' gradients. It gives the
/// gradient of each wanted input and parameter.
Replayable derivative_of(const Replayable& function, const variable_list& parameters, const std::vector<bool>& wanted,
                         std::size_t outputs) {
  const auto run = [=](const variable_list& given, bool again) {
    const auto first_gradient = given.begin() + static_cast<std::ptrdiff_t>(function.inputs);
    variable_list inputs(given.begin(), first_gradient);
    // Without their history, or a weight that is also used earlier would get that part of its gradient twice.
    for (Tensor& input : inputs) input = again ? input : input.detach().requires_grad_(input.requires_grad());
    const variable_list results = function.run(inputs, true);

    variable_list roots, gradients, sources;
    for (std::size_t i = 0; i < outputs; ++i) {
      if (!results[i].defined() || !results[i].requires_grad()) continue;
      roots.push_back(results[i]);
      gradients.push_back(given[function.inputs + i]);
    }
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) sources.push_back(i < inputs.size() ? inputs[i] : parameters[i - inputs.size()]);
    }
    if (roots.empty() || sources.empty()) return variable_list(sources.size());
    return torch::autograd::grad(roots, sources, gradients, again, again, /*allow_unused=*/true);
  };
  return {run, function.inputs + outputs};
}

variable_list apply_replayable(const Replayable& function, variable_list inputs, const variable_list& parameters);

// Its backward pass is one of its own kind, so derivatives of any order are right, and none keeps activations.
struct Recompute : torch::autograd::Function<Recompute> {
  // `sources` is the inputs and then the parameters. Autograd takes no undefined output, so `defined` marks them.
  static variable_list forward(AutogradContext* context, at::TensorList sources, const Replayable& function,
                               std::vector<bool>* defined) {
    context->save_for_backward(sources.vec());
    kernels::save_value(context, function);
    variable_list outputs = function.run(sources.slice(0, function.inputs).vec(), false);
    for (Tensor& output : outputs) {
      defined->push_back(output.defined());
      if (!output.defined()) output = torch::empty({0}, sources.back().options());
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list sources = context->get_saved_variables();
    const auto& function = kernels::saved_value<Replayable>(context);
    const auto first_parameter = sources.begin() + static_cast<std::ptrdiff_t>(function.inputs);
    const variable_list parameters(first_parameter, sources.end());
    variable_list inputs(sources.begin(), first_parameter);
    inputs.insert(inputs.end(), gradients.begin(), gradients.end());
    std::vector<bool> wanted;
    for (const Tensor& source : sources)
      wanted.push_back(source.requires_grad() && context->needs_input_grad(wanted.size()));

    const Replayable derivative = derivative_of(function, parameters, wanted, gradients.size());
    const variable_list found = torch::GradMode::is_enabled() ? apply_replayable(derivative, inputs, parameters)
                                                              : derivative.run(inputs, false);
    variable_list result(sources.size() + 2);
    for (std::size_t i = 0, next = 0; i < wanted.size(); ++i) {
      if (wanted[i]) result[i] = found[next++];
    }
    return result;
  }
};

variable_list apply_replayable(const Replayable& function, variable_list inputs, const variable_list& parameters) {
  inputs.insert(inputs.end(), parameters.begin(), parameters.end());
  std::vector<bool> defined;
  variable_list outputs = Recompute::apply(at::TensorList(inputs), function, &defined);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!defined[i]) outputs[i].reset();
  }
  return outputs;
}

}  // namespace

Tensor recompute(torch::nn::Module& module, std::function<Tensor(const Tensor&)> forward, const Tensor& input) {
  if (!torch::GradMode::is_enabled()) return forward(input);

  variable_list parameters;
  std::unordered_set<const void*> seen;  // A tied weight is listed under each of its names.
  for (const Tensor& parameter : module.parameters()) {
    if (parameter.requires_grad() && seen.insert(parameter.unsafeGetTensorImpl()).second)
      parameters.push_back(parameter);
  }
  Segment segment{std::move(forward), {DeviceState(torch::kCPU)}};
  if (!input.is_cpu()) segment.states.emplace_back(input.device());
  for (const auto& buffer : module.named_buffers()) {
    const std::string name = buffer.key().substr(buffer.key().rfind('.') + 1);
    if (buffer->defined() && (name == "running_mean" || name == "running_var" || name == "num_batches_tracked")) {
      segment.statistics.push_back(*buffer);
    }
  }
  const auto run = [kept = std::make_shared<Segment>(std::move(segment))](const variable_list& inputs, bool again) {
    return variable_list{again ? kept->run_again(inputs[0]) : kept->run(inputs[0])};
  };
  return apply_replayable({run, 1}, {input}, parameters)[0];
}

}  // namespace gputrain

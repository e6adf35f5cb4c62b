#include "gputrain/train/own_loop/optimizer_state.h"

#include <fmt/ranges.h>
#include <torch/optim.h>

#include "gputrain/core/error.h"

namespace gputrain::train {

namespace {

namespace optim = torch::optim;
using torch::Tensor;

// For each optimizer: its name, its options but the learning rate, and the fields of its state for one parameter.
template <typename Options, typename ParameterState>
struct StockTypes {
  using Settings = Options;
  using State = ParameterState;
};

template <typename Options, typename ParameterState>
struct StockAdam : StockTypes<Options, ParameterState> {
  static constexpr const char* kName = std::is_same_v<Options, optim::AdamOptions> ? "Adam" : "AdamW";
  static std::string describe(const Options& given) {
    return fmt::format("betas={} eps={} weight_decay={} amsgrad={}", given.betas(), given.eps(), given.weight_decay(),
                       given.amsgrad());
  }
  static void visit(ParameterState& state, const auto& field) {
    field("step", state.step());
    field("exp_avg", state.exp_avg());
    field("exp_avg_sq", state.exp_avg_sq());
    field("max_exp_avg_sq", state.max_exp_avg_sq());
  }
};

struct StockSgd : StockTypes<optim::SGDOptions, optim::SGDParamState> {
  static constexpr const char* kName = "SGD";
  static std::string describe(const Settings& given) {
    return fmt::format("momentum={} dampening={} weight_decay={} nesterov={}", given.momentum(), given.dampening(),
                       given.weight_decay(), given.nesterov());
  }
  static void visit(State& state, const auto& field) { field("momentum_buffer", state.momentum_buffer()); }
};

struct StockRmsProp : StockTypes<optim::RMSpropOptions, optim::RMSpropParamState> {
  static constexpr const char* kName = "RMSprop";
  static std::string describe(const Settings& given) {
    return fmt::format("alpha={} eps={} weight_decay={} momentum={} centered={}", given.alpha(), given.eps(),
                       given.weight_decay(), given.momentum(), given.centered());
  }
  static void visit(State& state, const auto& field) {
    field("step", state.step());
    field("square_avg", state.square_avg());
    field("momentum_buffer", state.momentum_buffer());
    field("grad_avg", state.grad_avg());
  }
};

struct StockAdagrad : StockTypes<optim::AdagradOptions, optim::AdagradParamState> {
  static constexpr const char* kName = "Adagrad";
  static std::string describe(const Settings& given) {
    return fmt::format("lr_decay={} eps={} weight_decay={} initial_accumulator_value={}", given.lr_decay(), given.eps(),
                       given.weight_decay(), given.initial_accumulator_value());
  }
  static void visit(State& state, const auto& field) {
    field("step", state.step());
    field("sum", state.sum());
  }
};

struct StockLbfgs : StockTypes<optim::LBFGSOptions, optim::LBFGSParamState> {
  static constexpr const char* kName = "LBFGS";
  static std::string describe(const Settings& given) {
    return fmt::format("max_iter={} max_eval={} tolerance_grad={} tolerance_change={} history_size={} line_search={}",
                       given.max_iter(), given.max_eval().value_or(0), given.tolerance_grad(), given.tolerance_change(),
                       given.history_size(), given.line_search_fn().value_or("none"));
  }
  // `al` is scratch space, which each step writes before it reads it.
  static void visit(State& state, const auto& field) {
    field("func_evals", state.func_evals());
    field("n_iter", state.n_iter());
    field("t", state.t());
    field("prev_loss", state.prev_loss());
    field("d", state.d());
    field("H_diag", state.H_diag());
    field("prev_flat_grad", state.prev_flat_grad());
    field("old_dirs", state.old_dirs());
    field("old_stps", state.old_stps());
    field("ro", state.ro());
  }
};

/// Calls `use` with the description above that fits, if any does.
void with_stock_kind(const optim::Optimizer& optimizer, const auto& use) {
  if (dynamic_cast<const optim::Adam*>(&optimizer)) use(StockAdam<optim::AdamOptions, optim::AdamParamState>());
  if (dynamic_cast<const optim::AdamW*>(&optimizer)) use(StockAdam<optim::AdamWOptions, optim::AdamWParamState>());
  if (dynamic_cast<const optim::SGD*>(&optimizer)) use(StockSgd());
  if (dynamic_cast<const optim::RMSprop*>(&optimizer)) use(StockRmsProp());
  if (dynamic_cast<const optim::Adagrad*>(&optimizer)) use(StockAdagrad());
  if (dynamic_cast<const optim::LBFGS*>(&optimizer)) use(StockLbfgs());
}

struct FieldWriter {
  models::Tensors& file;
  const std::string& prefix;

  void operator()(const std::string& key, const Tensor& value) const {
    if (value.defined()) file[prefix + key] = value;
  }
  void operator()(const std::string& key, std::int64_t value) const {
    (*this)(key, torch::scalar_tensor(value, torch::kInt64));
  }
  void operator()(const std::string& key, double value) const {
    (*this)(key, torch::scalar_tensor(value, torch::kFloat64));
  }
  void operator()(const std::string& key, const std::deque<Tensor>& values) const {
    for (std::size_t i = 0; i < values.size(); ++i) (*this)(fmt::format("{}.{}", key, i), values[i]);
  }
};

struct FieldReader {
  const models::Tensors& file;
  const std::string& prefix;
  const Tensor& parameter;

  void operator()(const std::string& key, Tensor& value) const {
    const auto found = file.find(prefix + key);
    if (found == file.end()) return;
    const Tensor& saved = found->second;
    // In the parameter's layout, as the optimizer makes it.
    value = saved.sizes() == parameter.sizes()
                ? torch::empty_like(parameter, saved.dtype()).copy_(saved)
                : saved.to(parameter.device(), saved.scalar_type(), false, /*copy=*/true);
  }
  void operator()(const std::string& key, std::int64_t& value) const {
    value = file.at(prefix + key).item<std::int64_t>();
  }
  void operator()(const std::string& key, double& value) const { value = file.at(prefix + key).item<double>(); }
  void operator()(const std::string& key, std::deque<Tensor>& values) const {
    for (std::string next; file.contains(prefix + (next = fmt::format("{}.{}", key, values.size())));)
      (*this)(next, values.emplace_back());
  }
};

}  // namespace

OptimizerState::OptimizerState(std::string name, optim::Optimizer& optimizer, const models::Tensors& weights)
    : name_(std::move(name)), optimizer_(optimizer) {
  std::vector<std::string> groups;
  with_stock_kind(optimizer, [&]<typename Kind>(Kind) {
    kind_ = Kind::kName;
    for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      const auto& options = static_cast<const Kind::Settings&>(group.options());
      first_rates_.push_back(options.lr());
      groups.push_back(fmt::format("{}(lr={} {})", kind_, options.lr(), Kind::describe(options)));
    }
  });
  if (kind_.empty()) {
    throw InputError(fmt::format("'{}' is not one of LibTorch's own optimizers, so Run does not know its state", name_),
                     fmt::format("give it as {{\"{}\", save, load}}, with two functions of your own", name_));
  }
  settings_ = fmt::format("{}", fmt::join(groups, ","));

  std::map<const void*, std::string> names;
  for (const auto& [key, weight] : weights) names.try_emplace(weight.unsafeGetTensorImpl(), key);
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const Tensor& parameter : group.params()) {
      const auto found = names.find(parameter.unsafeGetTensorImpl());
      if (found == names.end()) {
        throw InputError(
            fmt::format("'{}' trains a tensor of shape [{}] that Run was not given, so it would not be saved", name_,
                        fmt::join(parameter.sizes().vec(), ", ")),
            "give Run its model too, or the tensor itself");
      }
      parameters_.emplace_back(fmt::format("{}/{}/", name_, found->second), parameter);
    }
  }
}

void OptimizerState::check_unchanged() const {
  std::size_t count = 0;
  for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) count += group.params().size();
  if (optimizer_.param_groups().size() == first_rates_.size() && count == parameters_.size()) return;
  throw InputError(fmt::format("'{}' has other parameters than when Run was made, so it could not be resumed", name_),
                   "give it all its groups before; a parameter without a gradient is left as it is");
}

std::string OptimizerState::rate_key(std::size_t group) const { return fmt::format("{}/lr.{}", name_, group); }

void OptimizerState::save(models::Tensors& file) const {
  for (std::size_t group = 0; group < first_rates_.size(); ++group) {
    file[rate_key(group)] =
        torch::tensor({first_rates_[group], optimizer_.param_groups()[group].options().get_lr()}, torch::kFloat64);
  }
  with_stock_kind(optimizer_, [&]<typename Kind>(Kind) {
    for (const auto& [prefix, parameter] : parameters_) {
      const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
      if (found != optimizer_.state().end())
        Kind::visit(static_cast<Kind::State&>(*found->second), FieldWriter{file, prefix});
    }
  });
}

void OptimizerState::load(const models::Tensors& file) const {
  for (std::size_t group = 0; group < first_rates_.size() && file.contains(rate_key(group)); ++group) {
    const double first = file.at(rate_key(group))[0].item<double>(), last = file.at(rate_key(group))[1].item<double>();
    const double now = first_rates_[group];
    optimizer_.param_groups()[group].options().set_lr(now == first || first == 0 ? last : last / first * now);
  }
  with_stock_kind(optimizer_, [&]<typename Kind>(Kind) {
    for (const auto& [prefix, parameter] : parameters_) {
      // A parameter that has had no gradient has no state.
      const auto first = file.lower_bound(prefix);
      if (first == file.end() || !first->first.starts_with(prefix)) continue;
      auto state = std::make_unique<typename Kind::State>();
      Kind::visit(*state, FieldReader{file, prefix, parameter});
      optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    }
  });
}

}  // namespace gputrain::train

#include "gputrain/train/trainer.h"

#include <fmt/format.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/train/evaluation.h"
#include "gputrain/train/fit.h"
#include "gputrain/train/gpu_monitor.h"
#include "gputrain/train/logged_values.h"
#include "gputrain/train/settings.h"
#include "gputrain/train/shards/sharded_parameters.h"
#include "gputrain/train/tuning.h"

namespace gputrain {

namespace {

// Adds remedies to the LibTorch errors that users meet most.
[[noreturn]] void rethrow_with_advice(const comm::Communicator& ranks) {
  const Error error = comm::current_error();
  const std::string text = error.what();
  const auto says = [&](const char* words) { return error.remedy().empty() && text.find(words) != std::string::npos; };
  if (says("out of memory") || says("can't allocate memory") || says("bad_alloc")) {
    const std::string others = ranks.device().is_cpu() ? "" : train::others_on_gpu(ranks.gpu().uuid);
    throw Error(fmt::format("out of memory: {:.300}{}", text.substr(0, text.find('\n')), others),
                "put fewer samples through at once with --micro-batch, or use --precision bf16, or activation "
                "checkpointing (--recompute)",
                Error::Kind::permanent);
  }
  if (says("more than 1 value per channel"))
    throw InputError("batch norm got a single value: " + text,
                     "give each rank and micro-batch at least two samples, or use --sync-batch-norm");
  if (says("does not require grad and does not have a grad_fn"))
    throw Error(text, "if validation needs derivatives, set TrainerOptions::eval_gradients", Error::Kind::permanent);
  if (says("map::at"))
    throw Error("a map lacks a key (map::at)", "in on_evaluation, use the names that set_metrics gives, without val_",
                Error::Kind::permanent);
  if (says(" is sharded, and has no values here"))
    throw InputError(text.substr(0, text.find(". ")), "use it only inside a gputrain::with_parameters that lists it");
  if (says("view size is not compatible"))
    throw InputError(text, "use reshape or flatten in the model, or set TrainerOptions::channels_last to false");
  throw;
}

void place_model(train::Setup& setup) {
  if (setup.options.shard_parameters) {
    setup.shards = std::make_shared<train::ShardedParameters>(setup);
    return;
  }
  if (std::ranges::any_of(setup.model->parameters(), train::ParameterShare::of)) {
    throw InputError("an earlier Trainer has sharded this model's parameters",
                     "set shard_parameters here too, or load that run's model.safetensors into a new model");
  }
  setup.model->to(setup.group.device());
  if (setup.options.channels_last) train::use_channels_last(*setup.model);
}

}  // namespace

struct Trainer::State : train::Setup {};

Trainer::Trainer(Group& group, std::shared_ptr<torch::nn::Module> model, LossFunction loss, TrainerOptions options)
    : state_(new State{{group, std::move(model), std::move(loss), std::move(options)}}) {
  static std::int64_t trainers = 0;
  state_->id = ++trainers;
  train::check_options(state_->options);
  state_->values = std::make_shared<train::LoggedValues>(group.device());
  state_->precision = train::agree_on_precision(group.communicator(), state_->options.precision);
  train::tune_process(group.communicator(), state_->options);
  place_model(*state_);
  state_->metrics = [this](const Batch& batch) { return std::map<std::string, Loss>{{"loss", state_->loss(batch)}}; };
}

Trainer::~Trainer() = default;

void Trainer::set_metrics(MetricsFunction metrics) { state_->metrics = std::move(metrics); }

void Trainer::set_schedule(Schedule schedule) {
  if (state_->options.schedule != "constant")
    throw InputError("the program has a schedule of its own, and the schedule is set to " + state_->options.schedule,
                     "leave --schedule, or TrainerOptions::schedule, at constant");
  state_->schedule = std::move(schedule);
}

void Trainer::set_optimizer(const std::string& name, OptimizerFactory make) {
  state_->optimizer_name = name;
  state_->make_optimizer = std::move(make);
}

void Trainer::on_gradients(std::function<void(std::int64_t, const NamedTensors&)> callback) {
  state_->on_gradients.push_back(std::move(callback));
}

void Trainer::log(const std::string& name, const Loss& value) {
  state_->values->add(name, train::LoggedValues::Kind::mean, value);
}

void Trainer::count(const std::string& name, const torch::Tensor& amount) {
  state_->values->add(name, train::LoggedValues::Kind::count, Loss(amount, 1));
}

void Trainer::register_state(const std::string& name, torch::Tensor tensor) {
  if (state_->tensors.contains(name) || state_->custom.contains(name))
    throw InputError("the state '" + name + "' is registered twice", "give each a name of its own");
  state_->tensors[name] = std::move(tensor);
}

void Trainer::register_state(const std::string& name, std::function<std::string()> save,
                             std::function<void(const std::string&)> load) {
  register_state(name, torch::Tensor());  // for its check
  state_->tensors.erase(name);
  state_->custom[name] = {std::move(save), std::move(load)};
}

void Trainer::describe_weights(std::map<std::string, std::string> metadata) {
  state_->weights_metadata = std::move(metadata);
}

void Trainer::on_step(std::function<void(std::int64_t)> callback) { state_->on_step.push_back(std::move(callback)); }

void Trainer::on_evaluation(std::function<void(std::int64_t, const Metrics&)> callback) {
  state_->on_evaluation.push_back(std::move(callback));
}

void Trainer::request_stop() {
  state_->group.communicator().channel().request(comm::Channel::kStop, train::stop_request_of(*state_));
}

void Trainer::finish_early() {
  if (!state_->wants_finish)
    throw InputError("finish_early was called outside the callbacks", "call it in on_step or on_evaluation");
  state_->wants_finish = true;
}

Trainer::Result Trainer::fit(const std::shared_ptr<const Dataset>& training,
                             const std::shared_ptr<const Dataset>& validation) {
  comm::Communicator& ranks = state_->group.communicator();
  std::optional<train::Fit> fit;
  try {
    try {
      return fit.emplace(*state_, training, state_->options.no_eval ? nullptr : validation).run();
    } catch (...) {
      rethrow_with_advice(ranks);
    }
  } catch (...) {
    // While `fit` still lives: it records the failure, and then finishes any save that is under way.
    throw ranks.fail();
  }
}

Trainer::Metrics Trainer::evaluate(const std::shared_ptr<const Dataset>& dataset) {
  try {
    return *train::evaluate(*state_, dataset, [] { return true; });
  } catch (...) {
    rethrow_with_advice(state_->group.communicator());
  }
}

}  // namespace gputrain

// Programs that use the Trainer at the level of a fit: test-fits --plan NAME [OPTIONS]. Rank 0 prints a line for each
// fit, with its step, its directory and the sum of the model's weights afterwards.
#include <csignal>
#include <thread>

#include "gputrain/gputrain.h"

namespace {

using gputrain::Batch;
using gputrain::Loss;
using gputrain::Trainer;
using gputrain::TrainerOptions;
using Model = torch::nn::Sequential;

struct Choices {
  std::string plan = "one";
  std::string metrics = "mae";
  std::string logs;
  std::string mistake;
  int signal_fit = 1, signal_at = 0, request_at = 0, finish_at = 0, finish_after = 0, first_steps = 0;
  double pace = 0;
  bool own_schedule = false, derivatives = false;
};

Model make_model() { return Model(torch::nn::Linear(4, 8), torch::nn::Tanh(), torch::nn::Linear(8, 1)); }

// Exact in every build, so that stored runs find the same data. The last tensor numbers the samples.
std::shared_ptr<gputrain::TensorDataset> make_data(std::int64_t first, std::int64_t size) {
  const torch::Tensor x = (torch::arange(first * 4, (first + size) * 4).square() % 101 - 50).view({size, 4}) / 32;
  return std::make_shared<gputrain::TensorDataset>(
      Batch{x, x.sum(1, true) / 4, torch::arange(size).to(torch::kFloat32)});
}

class Program {
 public:
  Program(gputrain::Group& group, const Choices& choices) : group_(group), choices_(choices) {}

  std::unique_ptr<Trainer> make_trainer(Model model, const TrainerOptions& options) {
    auto trainer = std::make_unique<Trainer>(
        group_, model.ptr(), [this, model](const Batch& batch) mutable { return loss_of(model, batch); }, options);
    if (choices_.metrics != "default")
      trainer->set_metrics([this, model](const Batch& batch) mutable { return metrics_of(model, batch); });
    if (choices_.own_schedule)
      trainer->set_schedule([](std::int64_t step, std::int64_t total) {
        return 1 - static_cast<double>(step) / static_cast<double>(total);
      });
    trainer->on_step([this](std::int64_t step) { after_step(step); });
    trainer->on_evaluation([this, seen = 0](std::int64_t, const Trainer::Metrics& metrics) mutable {
      if (!choices_.logs.empty() && is_last_rank()) current_->log("validated", metrics.begin()->second);
      if (choices_.mistake == "metric") std::printf("%g\n", metrics.at("val_mae"));
      if (is_last_rank() && ++seen == choices_.finish_after) current_->finish_early();
    });
    return trainer;
  }

  Trainer::Result fit(Trainer& trainer, const Model& model, std::int64_t first_sample = 0) {
    ++fits_;
    current_ = &trainer;
    const Trainer::Result result = trainer.fit(make_data(first_sample, 40), make_data(1000, 10));
    if (choices_.mistake == "late-log") trainer.log("test", 1);
    double sum = 0;
    for (const torch::Tensor& parameter : model->parameters()) sum += parameter.cpu().sum().item<double>();
    if (group_.rank() == 0)
      std::printf("fit %d %ld %s %.9g\n", result.finished ? 1 : 0, result.step, result.run_dir.filename().c_str(), sum);
    return result;
  }

  Trainer::Result fit(const Model& model, const TrainerOptions& options, std::int64_t first_sample = 0) {
    return fit(*make_trainer(model, options), model, first_sample);
  }

  /// Goes on with a loop of its own. The run's options are those of the command line.
  int refine(Model model, const TrainerOptions& options) {
    ++fits_;
    gputrain::DataParallel parallel(group_, model.ptr());
    torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(options.lr).momentum(0.9));
    torch::nn::Linear head(1, 1);
    gputrain::DataParallel parallel_head(group_, head.ptr());
    torch::optim::SGD head_optimizer(head->parameters(), options.lr);
    std::vector<gputrain::Run::Object> objects = {{"model", model}};
    if (choices_.mistake != "no-optimizer") objects.emplace_back("optimizer", optimizer);
    gputrain::Run run(group_, objects);
    while (run.next_step()) {
      const torch::Tensor x = group_.share_of(torch::randn({options.batch_size, 4}));
      const torch::Tensor errors = (head(model->forward(x)) - x.sum(1, true) / 4).square().sum();
      run.log("loss", parallel.backward({errors, static_cast<double>(x.size(0))}));
      optimizer.step();
      if (choices_.mistake == "no-model") head_optimizer.step();
      head_optimizer.zero_grad();
      if (fits_ == choices_.signal_fit && run.step() == choices_.signal_at) std::raise(SIGUSR1);
      if (is_last_rank() && run.step() == choices_.finish_at) break;
    }
    return run.finish();
  }

 private:
  bool is_last_rank() const { return group_.rank() + 1 == group_.size(); }

  Loss loss_of(Model& model, const Batch& batch) {
    const auto rows = static_cast<double>(batch[0].size(0));
    const Loss loss((model->forward(torch::dropout(batch[0], 0.1, true)) - batch[1]).square().sum(), rows);
    if (choices_.mistake == "backward") model->forward(batch[0]).sum().backward();
    if (choices_.logs.empty()) return loss;
    current_->log(choices_.logs, loss);
    current_->log("index", Loss(batch[2].sum(), rows));
    current_->count("tokens", torch::full_like(batch[2], 3).sum());
    return loss;
  }

  std::map<std::string, Loss> metrics_of(Model& model, const Batch& batch) const {
    const auto rows = static_cast<double>(batch[0].size(0));
    const torch::Tensor x = batch[0].detach().requires_grad_(choices_.derivatives);
    const torch::Tensor y = model->forward(x);
    const Loss error((y - batch[1]).abs().sum(), rows);
    if (choices_.derivatives) return {{"loss", {torch::autograd::grad({y.sum()}, {x})[0].square().sum(), rows}}};
    if (choices_.metrics == "random") return {{"loss", {error.sum + torch::rand_like(y).sum(), rows}}};
    return {{choices_.metrics, error}};
  }

  void after_step(std::int64_t step) {
    if (!choices_.logs.empty() && is_last_rank()) current_->log("last_step", static_cast<double>(step));
    if (fits_ == choices_.signal_fit && step == choices_.signal_at) std::raise(SIGUSR1);
    if (fits_ > 1 && !std::filesystem::exists("hurry"))
      std::this_thread::sleep_for(std::chrono::duration<double>(choices_.pace));
    if (fits_ == 1 && step == choices_.request_at) current_->request_stop();
    if (is_last_rank() && step == choices_.finish_at) current_->finish_early();
  }

  gputrain::Group& group_;
  const Choices& choices_;
  Trainer* current_ = nullptr;
  int fits_ = 0;
};

int follow_plan(Program& program, const Choices& choices, TrainerOptions options) {
  const std::string& plan = choices.plan;
  torch::manual_seed(0);
  const Model model = make_model();
  if (plan == "one") return program.fit(model, options).exit_code();
  if (plan == "loop") return program.refine(model, options);
  if (plan == "fit-then-loop") {
    if (choices.mistake != "no-name") options.fit_name = "first";
    return program.fit(model, options).finished ? program.refine(model, options) : gputrain::kExitStopped;
  }
  if (plan == "loop-then-fit")
    return program.refine(model, options) == 0 ? program.fit(model, options).exit_code() : gputrain::kExitStopped;
  if (plan == "ensemble") {  // it seeds once, and does not look at the results
    for (int member = 0; member < 3; ++member) program.fit(member == 0 ? model : make_model(), options);
  } else if (plan == "folds" || plan == "same-name") {
    for (int fold = 0; fold < 2; ++fold) {
      options.fit_name = "fold-" + std::to_string(plan == "folds" ? fold : 0);
      if (!program.fit(make_model(), options, fold * 100).finished) return gputrain::kExitStopped;
    }
  } else if (plan == "stages" || plan == "longer") {
    TrainerOptions first = options;
    first.max_steps = choices.first_steps;
    model->parameters()[0].set_requires_grad(plan == "longer");
    program.fit(model, first);
    model->parameters()[0].set_requires_grad(true);
    return program.fit(model, options).exit_code();
  } else if (plan == "one-trainer") {
    const auto trainer = program.make_trainer(model, options);
    while (!program.fit(*trainer, model).finished) continue;
    program.fit(*trainer, model);
    model->parameters()[0].detach().fill_(0.1);
    program.fit(*trainer, model);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  using enum gputrain::CommandLine::OnResume;
  Choices choices;
  gputrain::CommandLine line("Test fits.", {.max_steps = 20, .batch_size = 8, .lr = 0.02, .precision = "fp32"});
  line.add("plan", &choices.plan, "which fits to make; see follow_plan");
  line.add("mistake", &choices.mistake, "one that newcomers make", may_change);
  line.add("metrics", &choices.metrics, "the name of the one metric, or default, or random", may_change);
  line.add("logs", &choices.logs, "log the loss under this name, and other values");
  line.add("signal-fit", &choices.signal_fit, "the fit that gets the signal", may_change);
  line.add("signal-at", &choices.signal_at, "raise USR1 at this step", may_change);
  line.add("request-at", &choices.request_at, "call request_stop at this step of the first fit", may_change);
  line.add("finish-at", &choices.finish_at, "the last rank finishes early at this step", may_change);
  line.add("finish-after", &choices.finish_after, "or after this many validations", may_change);
  line.add("first-steps", &choices.first_steps, "the length of the first stage", may_change);
  line.add("pace", &choices.pace, "seconds for a step after the first fit, until the file hurry exists", may_change);
  line.add("own-schedule", &choices.own_schedule, "the learning rate falls evenly");
  line.add("derivatives", &choices.derivatives, "validate on a derivative", may_change);
  bool eval_gradients = true;
  line.add("eval-gradients", &eval_gradients, "allow that", may_change);
  return line.run(argc, argv, [&](gputrain::Group& group, TrainerOptions options) {
    options.eval_gradients = choices.derivatives && eval_gradients;
    Program program(group, choices);
    return follow_plan(program, choices, std::move(options));
  });
}

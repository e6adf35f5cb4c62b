#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <torch/ordered_dict.h>
#include <vector>

#include "gputrain/data/dataset.h"
#include "gputrain/train/data_parallel.h"

namespace torch::optim {
class Optimizer;
}

namespace gputrain {

/// Settings for the parameters whose names match a shell pattern, such as "*.bias". The first match counts.
struct ParameterGroup {
  std::string pattern;
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

/// docs/reference.md describes each field. Most are options of gputrain-train too, some under another name.
struct TrainerOptions {
  /// The run ends at whichever of the two comes first. 0 is no limit, and with both 0 it lasts one epoch.
  std::int64_t epochs = 0;
  std::int64_t max_steps = 0;
  /// Over all ranks.
  std::int64_t batch_size = 128;
  /// The most samples that a rank puts through the model at once; 0 is its whole share.
  std::int64_t micro_batch = 0;
  std::uint64_t seed = 0;

  std::string optimizer = "adam";  ///< "sgd", "adam" or "adamw"
  double lr = 1e-3;
  double momentum = 0;
  /// Without it, 0.01 for adamw and otherwise 0.
  std::optional<double> weight_decay;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  std::vector<ParameterGroup> groups;
  /// The largest norm of all gradients together; 0 is no limit.
  double clip_norm = 0;

  std::string schedule = "constant";  ///< "constant", "cosine" or "step"
  std::int64_t warmup_steps = 0;
  std::int64_t decay_epochs = 30;
  double decay_factor = 0.1;

  std::string precision = "auto";  ///< "auto", "fp32", "bf16" or "fp16"
  /// Each rank keeps and updates only its part of the optimizer's state. Without it: on the CPU, not on GPUs.
  std::optional<bool> shard_optimizer;
  bool sync_batch_norm = false;
  bool compress_gradients = false;
  /// Gives four-dimensional weights channels-last strides. A model that calls `view` on a convolution's
  /// output needs `reshape` there, or this switched off.
  bool channels_last = true;
  bool tf32 = false;
  bool deterministic = false;
  /// The fastest way for CPU ranks on one machine. During `fit` they have one copy of the weights, which your code
  /// must not change, and under bf16 those of Linear and Conv2d layers are bfloat16.
  bool fused_cpu = false;
  int workers = 0;

  /// Without it: the launcher's, or else a new one in runs/.
  std::filesystem::path run_dir;
  /// Besides each epoch's end. 0 switches either off.
  std::int64_t checkpoint_steps = 0;
  double checkpoint_seconds = 900;
  int keep_checkpoints = 3;
  std::int64_t log_every = 50;
  /// A duration or a date, as for `gputrain run --deadline`.
  std::string deadline;

  /// Your own settings that affect the result. Like those above, they must be the same when the run resumes,
  /// unless `accept_change` names them.
  std::map<std::string, std::string> settings;
  std::vector<std::string> accept_change;

  /// On GPUs, replays each step from a captured graph, which saves the host nearly all its work. The loss function is
  /// then called only a few times, so whatever changes from step to step must be in a tensor on the device.
  bool graph = false;
  /// The fastest way on GPUs. During `fit` your code must not change the weights, and under bf16 or fp16 those of
  /// Linear and Conv2d layers have that type. The optimizer and the checkpoints keep float32.
  bool half_weights = false;

  /// Validates at every so many steps, in place of each epoch's end. The last step is always validated.
  std::int64_t eval_every = 0;
  /// Leaves autograd on during validation, for a metric that needs derivatives.
  bool eval_gradients = false;
  /// `fit` ignores its validation data.
  bool no_eval = false;
  /// The validation metric that chooses best.safetensors and that `patience` follows, as NAME[:max|:min]. Without it,
  /// the highest "accuracy", or else the lowest "loss".
  std::string best_metric;
  /// Finishes early after this many validations in a row that did not improve by more than `min_delta`. 0 is never.
  std::int64_t patience = 0;
  double min_delta = 0;
  /// Where a program has several fits, this one's folder in the run's fits/. Without it they are numbered.
  std::string fit_name;

  /// Keeps a moving average of the trained weights, with this decay, such as 0.999. Validation, `on_evaluation`, the
  /// best and final weights, and the model after `fit` all have that average. 0 is none.
  double ema_decay = 0;
  /// Every rank has loaded the frozen parameters itself, so they are not broadcast, and no file of the run holds them.
  bool skip_frozen = false;
  /// Each rank keeps only its share of the weights, gradients and optimizer state. The model must use its parameters
  /// inside `with_parameters`.
  bool shard_parameters = false;
};

/// The whole training loop, with validation, checkpoints, exact resume, stopping and the run directory.
class Trainer {
 public:
  /// Runs the model on a batch, which is on the group's device. Draw random numbers from LibTorch's generator,
  /// which is seeded anew at each step.
  using LossFunction = std::function<Loss(const Batch&)>;
  /// The same for validation. Each entry's sums and weights are added up over all samples and then divided.
  using MetricsFunction = std::function<std::map<std::string, Loss>(const Batch&)>;
  using Metrics = std::map<std::string, double>;
  /// The factor by which `lr` is multiplied for the update that follows `step` finished ones.
  using Schedule = std::function<double(std::int64_t step, std::int64_t total_steps)>;
  /// Tensors under the names of the trained parameters. A tied one is there once, under its first name.
  using NamedTensors = torch::OrderedDict<std::string, torch::Tensor>;
  using OptimizerFactory = std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors& weights)>;

  struct Result {
    bool finished = false;
    std::int64_t step = 0;
    /// Where this fit's weights and metrics are.
    std::filesystem::path run_dir;

    /// 0, or 75 if it was stopped and has more to do.
    int exit_code() const { return finished ? 0 : 75; }
  };

  /// Moves the model to the group's device.
  Trainer(Group& group, std::shared_ptr<torch::nn::Module> model, LossFunction loss, TrainerOptions options = {});
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Without it, validation gives "loss" alone.
  void set_metrics(MetricsFunction metrics);
  /// In place of `TrainerOptions::schedule`. A warm-up applies on top of it.
  void set_schedule(Schedule schedule);
  /// Replaces TrainerOptions::optimizer. Each `fit` calls `make`, which must use the tensors that it is given.
  /// Checkpoints hold what the optimizer's `save` writes, and a run resumes only with an optimizer of the same `name`.
  void set_optimizer(const std::string& name, OptimizerFactory make);

  /// Adds a value to the metrics, from the loss function or a callback. A line has its mean over all calls on all ranks
  /// since the line before, and a Loss is weighted. A tensor stays on its device. Calls during validation are ignored.
  void log(const std::string& name, const Loss& value);
  void log(const std::string& name, const torch::Tensor& value) { log(name, Loss(value, 1)); }
  void log(const std::string& name, double value) { log(name, torch::scalar_tensor(value, torch::kFloat64)); }
  /// The same for an amount, such as this rank's tokens. A line has the sum over all ranks as NAME_per_second.
  void count(const std::string& name, const torch::Tensor& amount);
  void count(const std::string& name, double amount) { count(name, torch::scalar_tensor(amount, torch::kFloat64)); }

  /// Adds to the checkpoints. Rank 0's value is saved, and every rank gets it back.
  void register_state(const std::string& name, torch::Tensor tensor);
  void register_state(const std::string& name, std::function<std::string()> save,
                      std::function<void(const std::string&)> load);

  /// Text that every weights file of the run carries, such as what the model's outputs mean. It must be the same on all
  /// ranks, and should hold no time or path, so that equal runs give equal files.
  void describe_weights(std::map<std::string, std::string> metadata);

  /// Callbacks run on every rank: after each update, before that step's checkpoint; and after each validation. A run
  /// that resumes at a validated step repeats the second, so that registered state comes out the same.
  void on_step(std::function<void(std::int64_t step)> callback);
  void on_evaluation(std::function<void(std::int64_t step, const Metrics&)> callback);
  /// Runs on every rank before clipping and the update, with the gradients of the mean loss over all ranks. It may
  /// change them in place, in the same way on every rank.
  void on_gradients(std::function<void(std::int64_t step, const NamedTensors& gradients)> callback);
  /// Any rank may call it during `fit`. All then save and stop at the same, slightly later, step.
  void request_stop();
  /// For `on_step` or `on_evaluation`, on any rank. Makes this step the last: the fit is finished, and a rerun trains
  /// no more.
  void finish_early();

  /// Starts the fit, resumes it, or finds it done. A program may make several, in the same order at every start.
  Result fit(const std::shared_ptr<const Dataset>& training,
             const std::shared_ptr<const Dataset>& validation = nullptr);

  /// Counts each sample once. Has "samples" besides the metrics.
  Metrics evaluate(const std::shared_ptr<const Dataset>& dataset);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gputrain

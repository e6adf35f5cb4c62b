#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/data/dataset.h"
#include "gputrain/train/data_parallel.h"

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

  struct Result {
    bool finished = false;
    std::int64_t step = 0;
    std::filesystem::path run_dir;

    /// 0, or 75 if it stopped early.
    int exit_code() const { return finished ? 0 : 75; }
  };

  /// Moves the model to the group's device.
  Trainer(Group& group, std::shared_ptr<torch::nn::Module> model, LossFunction loss, TrainerOptions options = {});
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Without it, validation gives "loss" alone. The best weights are those with the highest "accuracy", or else
  /// the lowest "loss".
  void set_metrics(MetricsFunction metrics);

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
  /// Any rank may call it during `fit`. All then save and stop at the same, slightly later, step.
  void request_stop();

  /// Starts the run, resumes it, or finds it done.
  Result fit(const std::shared_ptr<const Dataset>& training,
             const std::shared_ptr<const Dataset>& validation = nullptr);

  /// Counts each sample once. Has "samples" besides the metrics.
  Metrics evaluate(const std::shared_ptr<const Dataset>& dataset);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gputrain

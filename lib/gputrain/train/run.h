#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <variant>
#include <vector>

#include "gputrain/comm/group.h"

namespace gputrain {

struct RunOptions {
  /// 0 goes on until the program leaves its loop.
  std::int64_t max_steps = 0;

  /// Without it: the launcher's, or else a new one in runs/.
  std::filesystem::path run_dir;
  /// Besides at the end and at a stop. 0 switches either off.
  std::int64_t checkpoint_steps = 0;
  double checkpoint_seconds = 900;
  int keep_checkpoints = 3;
  /// A duration or a date, as for `gputrain run --deadline`.
  std::string deadline;

  /// Your own settings that affect the result. They must be the same when the run resumes.
  std::map<std::string, std::string> settings;
};

/// Gives your own training loop checkpoints, exact resume, safe stopping and the run directory. Every rank makes the
/// same calls, except that `log` is needed only on rank 0. A program has one Run.
///
///     gputrain::Run run(group, {{"model", model}, {"optimizer", optimizer}}, {.max_steps = 1000});
///     while (run.next_step()) { ... }
///     return run.finish();
class Run {
 public:
  /// Something that training changes, under its name in the checkpoints. It must live as long as the Run.
  struct Object {
    struct Bytes {
      std::function<std::string()> save;
      std::function<void(const std::string&)> load;
    };

    Object(std::string key, std::shared_ptr<torch::nn::Module> model) : name(std::move(key)), value(std::move(model)) {}
    template <typename Impl>
    Object(std::string key, const torch::nn::ModuleHolder<Impl>& model) : Object(std::move(key), model.ptr()) {}
    /// One of LibTorch's own optimizers.
    Object(std::string key, torch::optim::Optimizer& optimizer) : name(std::move(key)), value(&optimizer) {}
    Object(std::string key, torch::optim::LRScheduler& scheduler) : name(std::move(key)), value(&scheduler) {}
    /// Variables, which you may also assign to.
    Object(std::string key, torch::Tensor& tensor) : name(std::move(key)), value(&tensor) {}
    Object(std::string key, double& number) : name(std::move(key)), value(&number) {}
    Object(std::string key, std::int64_t& number) : name(std::move(key)), value(&number) {}
    /// Anything else.
    Object(std::string key, std::function<std::string()> save, std::function<void(const std::string&)> load)
        : name(std::move(key)), value(Bytes{std::move(save), std::move(load)}) {}

    std::string name;
    std::variant<std::shared_ptr<torch::nn::Module>, torch::optim::Optimizer*, torch::optim::LRScheduler*,
                 torch::Tensor*, double*, std::int64_t*, Bytes>
        value;
  };

  /// Starts the run, resumes it, or finds it done. The objects then have their saved state. The first `next_step` loads
  /// it again, which undoes what the code in between did to them, and also restores LibTorch's default generators.
  Run(Group& group, std::vector<Object> objects, const RunOptions& options = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  /// Ends the step under way, and saves if that is due. False if the run has finished, or the ranks have agreed to
  /// stop.
  bool next_step();
  /// The number of the step under way, from 1. Outside the loop, the number of steps that are done.
  std::int64_t step() const;

  /// Adds rank 0's value to this step's line of metrics. A "loss" that is not finite fails the run.
  void log(const std::string& name, double value);
  /// For a tensor of one element. It waits for the GPU.
  void log(const std::string& name, const torch::Tensor& value);

  /// Call it after the loop. If the program has left the loop by itself, this saves, and the run is finished for good.
  /// Gives the code for `main` to return: 0, or 75 if the run has stopped and can go on.
  [[nodiscard]] int finish();

  std::filesystem::path directory() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gputrain

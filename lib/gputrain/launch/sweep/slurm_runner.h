#pragma once

#include <functional>

#include "gputrain/launch/sweep/runner.h"

namespace gputrain::sweep {

/// Runs each round of a sweep as a job array. The jobs outlive it, and the next runner takes them over.
class SlurmRunner : public Runner {
 public:
  /// Queues these runs as one array.
  using Submit = std::function<void(const std::vector<std::size_t>&)>;

  SlurmRunner(const Path& folder, const std::vector<Run>& runs, Submit submit, Environment environment)
      : Runner(folder, runs), submit_(std::move(submit)), environment_(std::move(environment)) {}

 private:
  void run_round(const std::vector<std::size_t>& members) override;
  void stop_runs(int signal) override;
  /// The runs that have a job, or of which Slurm does not say.
  std::set<std::size_t> runs_with_jobs() const;

  Submit submit_;
  Environment environment_;
};

}  // namespace gputrain::sweep

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gputrain/cli/options.h"
#include "gputrain/cluster/gpu_choice.h"
#include "gputrain/launch/program.h"

namespace gputrain::launch {

/// What the user asked of `gputrain run`.
struct RunRequest {
  Command program;
  ProgramTraits traits;
  std::optional<Path> run_directory;
  Path runs_folder;

  cluster::GpuRequest gpus;
  bool wait = false;
  bool preemptible = false;
  /// 0 for no limit.
  int max_gpus_per_user = 0;
  Seconds idle_after{};
  std::optional<int> ranks;
  std::optional<int> ranks_per_node;
  std::optional<int> cpus_per_task;
  std::string backend;
  std::string mpi;
  int nodes = 1;
  int node_rank = 0;
  std::string master_address;
  std::optional<int> master_port;

  bool detach = false;
  bool label = false;
  bool allow_login_node = false;
  std::vector<std::string> login_nodes;
  std::string stage;
  std::string local_disk;
  std::string container;
  std::vector<std::string> binds;

  std::optional<double> deadline;
  Seconds timeout{};
  int max_restarts = 0;
  int max_attempts = 0;
  /// The program keeps its own checkpoints, and knows nothing of gputrain.
  bool resumes_by_itself = false;
  bool accept_changes = false;
  bool chain = false;
  std::string mirror;
  Seconds mirror_wait{};
  std::string on_finish;
  std::string on_stop;
  std::string on_failure;
  std::string on_mirror_failure;
  /// The options that were given or that a profile has set, for `gputrain rerun`.
  Command options;
};

/// Options that `run` has, and that `submit` hands on to it.
std::vector<cli::Option> job_options();
/// Those, and the ones that only `run` has.
cli::Usage run_usage();

/// Reads and checks the options of `run`, or those of them that another command has.
RunRequest read_request(const cli::Arguments& arguments, const Environment& environment);

/// The options of `options` that were given, as a command line.
Command given_options(const cli::Arguments& arguments, const std::vector<cli::Option>& options);

}  // namespace gputrain::launch

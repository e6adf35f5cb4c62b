#include "gputrain/launch/request.h"

#include <algorithm>

#include "gputrain/cluster/host_list.h"
#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/text.h"

namespace gputrain::launch {

namespace {

std::optional<int> count_of(const cli::Arguments& arguments, const std::string& name, int min, int max) {
  const auto value = arguments.integer(name, min, max);
  return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
}

cluster::GpuRequest read_gpus(const cli::Arguments& arguments) {
  cluster::GpuRequest request{.force = arguments.flag("force")};
  request.count =
      arguments.text("gpus") == "all" ? cluster::GpuRequest::kAll : count_of(arguments, "gpus", 0, cluster::kMaxGpus);
  for (const std::string& piece : core::split(arguments.text("devices"), ',')) {
    const auto index = core::parse_integer(core::trim(piece)).value_or(-1);
    if (index < 0 || index > cluster::kMaxGpus || std::ranges::count(request.devices, index) > 0) {
      throw InputError(fmt::format("--devices is '{:.80}'", arguments.text("devices")),
                       "list different numbers from nvidia-smi, as in --devices 2,3");
    }
    request.devices.push_back(static_cast<int>(index));
  }
  if (request.count && !request.devices.empty())
    throw InputError("--gpus and --devices both choose the GPUs", "give one of them");
  return request;
}

void read_placement(const cli::Arguments& arguments, RunRequest& request) {
  request.gpus = read_gpus(arguments);
  request.preemptible = arguments.flag("preemptible");
  request.wait = arguments.flag("wait") || request.preemptible;
  request.max_gpus_per_user = count_of(arguments, "max-gpus-per-user", 1, cluster::kMaxGpus).value_or(0);
  request.idle_after = *arguments.duration("idle-after");
  request.ranks = count_of(arguments, "ranks", 1, cluster::kMaxRanks);
  const std::string per_node = arguments.text("ranks-per-node");
  if (per_node != "gpu" && per_node != "auto")
    request.ranks_per_node = count_of(arguments, "ranks-per-node", 1, cluster::kMaxGpus);
  if (per_node == "gpu" || per_node == "auto")
    request.gpus.count = request.gpus.count.value_or(cluster::GpuRequest::kAll);
  request.nodes = count_of(arguments, "nnodes", 1, cluster::kMaxHosts).value_or(1);
  request.node_rank = count_of(arguments, "node-rank", 0, request.nodes - 1).value_or(0);
  request.master_address = arguments.text("master-addr");
  request.master_port = count_of(arguments, "master-port", 1, 65535);
  if (request.nodes > 1 && (request.master_address.empty() || !arguments.has("node-rank"))) {
    throw InputError("--nnodes needs --master-addr and --node-rank",
                     "give every machine the address of node 0, and its own number");
  }
}

void read_run_directory(const cli::Arguments& arguments, RunRequest& request) {
  const auto own = own_run_directory(request.program, request.traits);
  if (own) request.run_directory = core::absolute_path(*own);
  if (arguments.has("run-dir")) {
    const Path given = core::absolute_path(arguments.text("run-dir"));
    if (own && given != request.run_directory) {
      throw InputError(fmt::format("--run-dir is {}, but the program's own is {}", given.string(), *own),
                       "give it once");
    }
    request.run_directory = given;
  }
  request.runs_folder = core::absolute_path(Path(arguments.text("scratch")) / "runs");
}

}  // namespace

std::vector<cli::Option> job_options() {
  return {
      {"backend", "B", "nccl, mpi or shm, for programs built on the library", "auto"},
      {"mpi", "PLUGIN", "srun's MPI plugin, such as pmix or none", "auto"},
      {"deadline", "T", "save and stop before this: a duration such as 8h, or a date such as '2027-01-31 18:00'"},
      {"timeout", "T", "how long a rank may be frozen before the job ends", "10m"},
      {"max-restarts", "N", "outside a batch job, how often failed ranks start again from the last checkpoint", "0"},
      {"max-attempts", "N", "in a batch job, give up after this many attempts in a row that save no progress", "5"},
      {"resumable", "",
       "the program saves and resumes by itself: warn it with SIGUSR1, and requeue it until --max-attempts are used"},
      {"accept-changes", "", "resume a script that uses gputrain.Run although its arguments or data have changed"},
      {"chain", "", "where requeue is switched off, go on in a dependent job"},
      {"mirror", "DEST", "keep a copy of the run in a path, in HOST:PATH or in an rclone remote, and restore from it"},
      {"mirror-wait", "T", "how long to wait for the last upload", "30m"},
      {"on-finish", "CMD", "shell command to run once the run has finished, and is verified at the mirror"},
      {"on-stop", "CMD", "the same, for a run that has stopped early"},
      {"on-failure", "CMD", "the same, for a run that has failed"},
      {"on-mirror-failure", "CMD", "runs in place of those three if the last upload does not succeed in time"},
      {"stage", "PATH", "copy or unpack this onto each node's own disk, and hand the program that copy"},
      {"local-disk", "DIR", "where --stage puts it (default: $SLURM_TMPDIR, $TMPDIR or /tmp)"},
      {"container", "IMAGE", "run the program in this Apptainer image"},
      {"bind", "PATH", "another folder for the container to see", "", true},
      {"label", "", "start every line of output with its rank"},
  };
}

cli::Usage run_usage() {
  std::vector<cli::Option> options = {
      {"gpus", "N", "take this many free GPUs, or `all`; 0 trains on the CPU"},
      {"devices", "LIST", "take these GPUs, by the numbers that nvidia-smi shows"},
      {"wait", "", "join this machine's queue, and start when it is your turn"},
      {"preemptible", "", "borrow idle GPUs: save, give them back and queue again when a user who holds fewer waits"},
      {"force", "", "take named GPUs even if they are in use"},
      {"ranks", "N", "how many processes (default: one for each GPU, or one)"},
      {"ranks-per-node", "N", "the same for each machine; also spelled --nproc-per-node"},
      {"cpus-per-task", "N", "threads for each rank (default: its share of the CPUs)"},
      {"run-dir", "D", "where checkpoints and logs go; the same command with the same one resumes"},
      {"scratch", "DIR", "without --run-dir, make one in DIR/runs (default: the current folder)"},
      {"detach", "", "go on in the background, also after logout"},
      {"nnodes", "N", "how many machines take part, without Slurm"},
      {"node-rank", "N", "which of them this is, from 0"},
      {"master-addr", "HOST", "the address of machine 0"},
      {"master-port", "PORT", "the port on machine 0 (default: 29500 with --nnodes, and otherwise a free one)"},
      {"max-gpus-per-user", "N", "beyond this many GPUs only preemptible runs start, for a site's profile"},
      {"idle-after", "T", "report a GPU that the run holds but has not used for this long", "1h"},
      {"allow-login-node", "", "train here even if this looks like a cluster's login node"},
      {"login-nodes", "PATTERN", "host names that are login nodes, for a site's profile", "", true}};
  std::ranges::copy(job_options(), std::back_inserter(options));
  return {.command = "gputrain run",
          .synopsis = "[OPTIONS] -- PROGRAM [ARGS...]",
          .summary =
              "Run a program here, or across the Slurm allocation that you are in.\n"
              "It starts one rank for each GPU, keeps their logs, and ends them together.",
          .options = options,
          .examples = {"gputrain run --gpus 2 -- gputrain-train --model cnn --data fashion-mnist",
                       "gputrain run --gpus 4 --wait --detach --run-dir runs/big -- python train.py",
                       "gputrain run --mirror lab:runs/a --deadline 8h --on-finish 'sudo poweroff' -- ./my-trainer"},
          .rest = cli::Usage::Rest::program,
          .aliases = {{"nproc-per-node", "ranks-per-node"},
                      {"nproc_per_node", "ranks-per-node"},
                      {"node_rank", "node-rank"},
                      {"master_addr", "master-addr"},
                      {"master_port", "master-port"},
                      {"max_restarts", "max-restarts"}}};
}

RunRequest read_request(const cli::Arguments& arguments, const Environment& environment) {
  RunRequest request;
  request.program = arguments.rest();
  if (request.program.empty()) {
    throw InputError("no program was given", fmt::format("write it after two dashes: {} [OPTIONS] -- PROGRAM ARGS...",
                                                         arguments.usage().command));
  }
  request.options = given_options(arguments, arguments.usage().options);
  request.traits = inspect_program(request.program, core::with_own_programs(environment));
  request.resumes_by_itself = arguments.flag("resumable") && !request.traits.uses_trainer;
  request.traits.resumable |= request.resumes_by_itself;
  request.accept_changes = arguments.flag("accept-changes");
  read_run_directory(arguments, request);
  if (arguments.accepts("devices")) read_placement(arguments, request);
  request.cpus_per_task = count_of(arguments, "cpus-per-task", 1, cluster::kMaxRanks);
  request.backend = arguments.choice("backend", {"auto", "nccl", "mpi", "shm"});
  request.mpi = arguments.text("mpi");
  request.detach = arguments.flag("detach");
  request.label = arguments.flag("label");
  request.allow_login_node = arguments.flag("allow-login-node");
  request.login_nodes = arguments.all("login-nodes");
  request.stage = arguments.text("stage");
  request.local_disk = arguments.text("local-disk");
  request.container = arguments.text("container");
  request.binds = arguments.all("bind");
  if (arguments.has("deadline"))
    request.deadline = core::parse_deadline(arguments.text("deadline"), arguments.label("deadline"), core::wall_time());
  if (request.deadline && *request.deadline < core::wall_time() && !environment.has("GPUTRAIN_SCRIPT")) {
    throw InputError(fmt::format("the deadline, {}, has passed", core::format_date(*request.deadline)),
                     "give a later one, or none");
  }
  const bool timeout_from_variable = !arguments.has("timeout") && environment.has("GPUTRAIN_TIMEOUT");
  request.timeout = timeout_from_variable
                        ? core::parse_duration(environment.text("GPUTRAIN_TIMEOUT"), "GPUTRAIN_TIMEOUT")
                        : *arguments.duration("timeout");
  request.max_restarts = *count_of(arguments, "max-restarts", 0, 1000000);
  request.max_attempts = *count_of(arguments, "max-attempts", 1, 1000000);
  request.chain = arguments.flag("chain");
  request.mirror = arguments.text("mirror");
  request.mirror_wait = *arguments.duration("mirror-wait");
  request.on_finish = arguments.text("on-finish");
  request.on_stop = arguments.text("on-stop");
  request.on_failure = arguments.text("on-failure");
  request.on_mirror_failure = arguments.text("on-mirror-failure");
  for (const char* name : {"stage", "container"}) {
    if (arguments.has(name) && !std::filesystem::exists(arguments.text(name))) {
      throw InputError(fmt::format("{} is {}, which does not exist", arguments.label(name), arguments.text(name)),
                       "check the path");
    }
  }
  return request;
}

Command given_options(const cli::Arguments& arguments, const std::vector<cli::Option>& options) {
  Command line;
  for (const cli::Option& option : options) {
    const std::string name = option.long_name();
    if (option.value.empty()) {
      if (arguments.flag(name)) line.push_back("--" + name);
      continue;
    }
    for (const std::string& value : arguments.all(name)) line.push_back(fmt::format("--{}={}", name, value));
  }
  return line;
}

}  // namespace gputrain::launch

#include "gputrain/launch/submit/job_request.h"

#include <algorithm>
#include <set>

#include "gputrain/cluster/host_list.h"
#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/request.h"
#include "gputrain/slurm/job.h"
#include "gputrain/slurm/sbatch_options.h"

namespace gputrain::launch {

namespace {

struct GpuCount {
  std::string type;
  int count = 0;
};

GpuCount parse_gpus(const std::string& text, const std::string& what) {
  const auto colon = text.rfind(':');
  const auto count = core::parse_integer(text.substr(colon + 1));
  if (!count || *count < 0 || *count > cluster::kMaxRanks)
    throw InputError(fmt::format("{} is '{:.80}'", what, text), "write a number, or TYPE:NUMBER as in a100:4");
  return {colon == std::string::npos ? "" : text.substr(0, colon), static_cast<int>(*count)};
}

void read_gpus(const cli::Arguments& arguments, JobRequest& job) {
  GpuCount gpus;
  std::vector<std::string> other_resources;
  if (arguments.has("gpus-per-node"))
    gpus = parse_gpus(arguments.text("gpus-per-node"), arguments.label("gpus-per-node"));
  for (const std::string& item : core::split(arguments.text("gres"), ',')) {
    if (item != "gpu" && !item.starts_with("gpu:")) {
      other_resources.push_back(item);
      continue;
    }
    const bool has_count = core::parse_integer(item.substr(item.rfind(':') + 1)).has_value();
    gpus = parse_gpus((item + (has_count ? "" : ":1")).substr(4), arguments.label("gres"));
  }
  if (arguments.has("gpus")) {
    gpus = parse_gpus(arguments.text("gpus"), arguments.label("gpus"));
    if (gpus.count % job.nodes != 0) {
      throw InputError(
          fmt::format("{} cannot be spread evenly over {} nodes", core::counted(gpus.count, "GPU"), job.nodes),
          "use --gpus-per-node");
    }
    gpus.count /= job.nodes;
  }
  if (!other_resources.empty()) job.others.push_back("--gres=" + core::join(other_resources, ","));
  job.gpus_per_node = gpus.count;
  job.gpu_type = gpus.type.empty() ? arguments.text("gpu-type") : gpus.type;
}

void read_ranks(const cli::Arguments& arguments, const ProgramTraits& traits, JobRequest& job) {
  const auto per_node = arguments.integer("ranks-per-node", 1, cluster::kMaxGpus);
  const auto total = arguments.integer("ranks", job.nodes, cluster::kMaxRanks);
  if (total && per_node && *total != *per_node * job.nodes)
    throw InputError("--ranks is not --nodes times --ranks-per-node", "give one of the two");
  job.ranks = static_cast<int>(total.value_or(per_node.value_or(std::max(job.gpus_per_node, 1)) * job.nodes));
  if (traits.starts_own_ranks) job.ranks = job.nodes;
  if (job.gpus_per_node > 0 && job.most_ranks_on_a_node() > job.gpus_per_node) {
    throw InputError(fmt::format("{} ranks on a node cannot share {}", job.most_ranks_on_a_node(),
                                 core::counted(job.gpus_per_node, "GPU")),
                     "give each rank a GPU of its own");
  }
}

void read_shares(const cli::Arguments& arguments, const std::vector<slurm::Node>& site, const slurm::Client& client,
                 JobRequest& job) {
  int cpus_per_gpu = 4;
  int megabytes_per_gpu = 32000;
  // A partition that sinfo does not list is one that the site maps to others.
  const std::vector<slurm::Node> listed = slurm::nodes_in(site, job.partition);
  for (const slurm::Node& node : listed.empty() ? site : listed) {
    if (slurm::count_gpus(node.gres, job.gpu_type) < std::max(job.gpus_per_node, 1)) continue;
    cpus_per_gpu = std::clamp(node.cpus / slurm::count_gpus(node.gres), 1, cpus_per_gpu);
    megabytes_per_gpu = std::min(node.memory_mb / slurm::count_gpus(node.gres) * 9 / 10, megabytes_per_gpu);
  }
  const auto node_cpus =
      arguments.integer("cpus-per-gpu", 1, cluster::kMaxGpus).value_or(cpus_per_gpu) * job.gpus_per_node;
  job.cpus_per_task =
      static_cast<int>(arguments.integer("cpus-per-task", 1, cluster::kMaxRanks)
                           .value_or(std::max<std::int64_t>(node_cpus / job.most_ranks_on_a_node(), 1)));
  const std::string per_gpu = arguments.text("mem-per-gpu");
  if (arguments.has("mem")) {
    job.memory = "--mem=" + arguments.text("mem");
    return;
  }
  if (job.gpus_per_node == 0 || per_gpu == "none" || job.passes("mem-per-cpu")) return;
  if (!per_gpu.empty()) {
    job.memory = "--mem-per-gpu=" + per_gpu;
    return;
  }
  std::int64_t megabytes = std::int64_t{megabytes_per_gpu} * job.gpus_per_node;
  if (const auto most = site.empty() ? std::nullopt : client.max_memory_per_cpu(job.partition))
    megabytes = std::min(megabytes, std::int64_t{*most} * job.cpus_per_task * (job.ranks / job.nodes));
  if (megabytes > 0) job.memory = fmt::format("--mem={}M", megabytes);
}

std::string offered_gpus(const std::vector<slurm::Node>& site) {
  std::set<std::string> offers;
  for (const slurm::Node& node : site) {
    if (slurm::count_gpus(node.gres) > 0)
      offers.insert(fmt::format("{} in partition {}", node.gres.substr(0, node.gres.find('(')), node.partition));
  }
  return offers.empty() ? "this cluster has no GPUs"
                        : "the nodes have " + core::join({offers.begin(), offers.end()}, ", ");
}

void check_time_limit(const JobRequest& job, const std::vector<slurm::Node>& nodes, const std::string& where) {
  if (!job.time || nodes.empty() || job.passes("qos")) return;  // a QoS may lift a partition's limit
  const auto longest = std::ranges::max(nodes, {}, [](const slurm::Node& node) {
                         return node.time_limit.value_or(Seconds::max());
                       }).time_limit;
  if (longest && *job.time > *longest) {
    throw InputError(fmt::format("--time is {}, but {} allows {}", slurm::format_time_limit(*job.time), where,
                                 slurm::format_time_limit(*longest)),
                     fmt::format("use --time {}: a run that can resume requeues itself until it has finished",
                                 slurm::format_time_limit(*longest)));
  }
}

void check_against_nodes(const JobRequest& job, const std::vector<slurm::Node>& site) {
  std::vector<slurm::Node> nodes = slurm::nodes_in(site, job.partition);
  if (nodes.empty() && !job.partition.empty()) {
    std::set<std::string> names;
    for (const slurm::Node& node : site) names.insert(node.partition);
    throw InputError(fmt::format("there is no partition '{}'", job.partition),
                     "choose one of: " + core::join({names.begin(), names.end()}, ", "));
  }
  // A site may route a job that names no partition to the one that fits it.
  if (job.partition.empty()) nodes = site;
  const std::string where = job.partition.empty() ? "this cluster" : "partition " + job.partition;
  const auto keep = [&](const auto& fits, const std::string& what, const std::string& remedy) {
    std::erase_if(nodes, std::not_fn(fits));
    std::set<std::string> names;
    for (const slurm::Node& node : nodes) names.insert(node.name);
    if (std::ssize(names) < job.nodes)
      throw InputError(
          fmt::format("the job needs {}{}, but {} has {}", core::counted(job.nodes, "node"), what, where, names.size()),
          remedy);
  };
  keep([](const slurm::Node&) { return true; }, "", "ask for fewer nodes");
  keep([&](const slurm::Node& node) { return slurm::count_gpus(node.gres, job.gpu_type) >= job.gpus_per_node; },
       " with " + core::counted(job.gpus_per_node, job.gpu_type.empty() ? "GPU" : job.gpu_type + " GPU"),
       offered_gpus(site));
  const int cpus = job.cpus_per_task * job.most_ranks_on_a_node();
  keep([&](const slurm::Node& node) { return node.cpus >= cpus; }, " with " + core::counted(cpus, "CPU"),
       "lower --cpus-per-task");
  check_time_limit(job, nodes, where);
}

}  // namespace

Command JobRequest::options() const {
  Command line = {fmt::format("--nodes={}", nodes), ranks % nodes == 0
                                                        ? fmt::format("--ntasks-per-node={}", ranks / nodes)
                                                        : fmt::format("--ntasks={}", ranks)};
  if (gpus_per_node > 0)
    line.push_back(fmt::format("--gpus-per-node={}{}", gpu_type.empty() ? "" : gpu_type + ":", gpus_per_node));
  line.push_back(fmt::format("--cpus-per-task={}", cpus_per_task));
  if (!memory.empty()) line.push_back(memory);
  if (time) line.push_back("--time=" + slurm::format_time_limit(*time));
  if (!partition.empty()) line.push_back("--partition=" + partition);
  return core::concatenated(line, others);
}

bool JobRequest::passes(const std::string& option) const { return slurm::sbatch_value(others, option).has_value(); }

std::vector<cli::Option> resource_options() {
  return {
      {"nodes,N", "N", "how many nodes", "1"},
      {"gpus-per-node", "[TYPE:]N", "GPUs on each node"},
      {"gpus,G", "[TYPE:]N", "GPUs in all"},
      {"gres", "LIST", "as for sbatch; gpu:N counts as --gpus-per-node N"},
      {"gpu-type", "TYPE", "the type where none is named"},
      {"ranks-per-node", "N",
       "processes on each node (default: one for each GPU, or one); also spelled --ntasks-per-node"},
      {"ranks,n", "N", "processes in all; also spelled --ntasks"},
      {"cpus-per-task,c", "N", "CPUs for each rank"},
      {"cpus-per-gpu", "N", "the same for each GPU (default: 4, or a GPU's share of its node if that is less)"},
      {"mem", "SIZE", "memory on each node"},
      {"mem-per-gpu", "SIZE",
       "the same for each GPU, or `none` (default: 32G, or a GPU's share of its node if that is less)"},
      {"time,t", "T", "time limit of one job, as for sbatch; 8h works too"},
      {"partition,p", "P", "Slurm partition"},
      {"account,A", "A", "Slurm account"},
      {"qos,q", "Q", "Slurm quality of service"},
      {"job-name,J", "S", "the name that squeue shows"},
      {"sbatch", "OPTION", "any other option of sbatch, for profiles; on the command line just write it", "", true}};
}

std::map<std::string, std::string> resource_aliases() {
  return {{"ntasks-per-node", "ranks-per-node"},
          {"nproc-per-node", "ranks-per-node"},
          {"nproc_per_node", "ranks-per-node"},
          {"ntasks", "ranks"},
          {"nnodes", "nodes"},
          {"modules", "module"}};
}

cli::Usage submit_usage() {
  std::vector<cli::Option> options = resource_options();
  options.insert(options.end(),
                 {{"array,a", "RANGE", "as for sbatch; element N gets the run directory D/task-N"},
                  {"max-array-width", "N", "how many elements of an array may run at once"},
                  {"module", "NAME", "load this module in the job", "", true},
                  {"environment", "NAME", "activate this conda environment, or this venv or conda folder, in the job"},
                  {"run-dir", "D", "where checkpoints and logs go; the same command with the same one resumes"},
                  {"scratch", "DIR", "without --run-dir, make one in DIR/runs (default: the current folder)"},
                  {"snapshot", "", "run from a copy of the code as it is now"},
                  {"snapshot-from", "DIR", "run the code of this earlier snapshot, as `gputrain rerun` does"},
                  {"template", "FILE", "your own script in place of share/gputrain/slurm/job.sbatch"},
                  {"dry-run", "", "print the script, and change nothing"},
                  {"json", "", "print the job id and the run directory as JSON"}});
  std::ranges::copy(job_options(), std::back_inserter(options));
  return {
      .command = "gputrain submit",
      .synopsis = "[OPTIONS] [SBATCH OPTIONS] -- PROGRAM [ARGS...]",
      .summary =
          "Queue a run on a Slurm cluster.\nIt requeues itself after a time limit, preemption or node failure, until "
          "it has finished.",
      .options = options,
      .examples = {"gputrain submit --gpus-per-node 4 --time 8:00:00 -- gputrain-train --model resnet50 --data cifar10",
                   "gputrain submit --nodes 2 --gpus-per-node a100:4 --mail-type=END --snapshot -- python train.py"},
      .rest = cli::Usage::Rest::program,
      .aliases = resource_aliases(),
      .passes_unknown = true};
}

std::string chosen_clusters(const cli::Arguments& arguments, const Environment& environment) {
  const auto given = slurm::sbatch_value(core::concatenated(arguments.all("sbatch"), arguments.unknown()), "clusters");
  return given.value_or(environment.text("SBATCH_CLUSTERS"));
}

JobRequest read_job_request(const cli::Arguments& arguments, const ProgramTraits& traits,
                            const std::vector<slurm::Node>& site, const slurm::Client& client) {
  JobRequest job;
  job.nodes = static_cast<int>(*arguments.integer("nodes", 1, cluster::kMaxHosts));
  job.partition = arguments.text("partition");
  if (arguments.has("time")) job.time = slurm::parse_time_limit(arguments.text("time"), arguments.label("time"));
  job.others = given_options(arguments, {{"account", "A"}, {"qos", "Q"}});
  if (arguments.has("time") && !job.time) job.others.emplace_back("--time=0");
  job.others = core::concatenated(core::concatenated(job.others, arguments.all("sbatch")), arguments.unknown());
  for (const char* name : {"devices", "detach", "force", "wrap", "gpus-per-task"}) {
    if (job.passes(name))
      throw InputError(fmt::format("--{} does not apply to `{}`", name, arguments.usage().command),
                       "ask for GPUs with --gpus-per-node, and name the program after --");
  }
  read_gpus(arguments, job);
  read_ranks(arguments, traits, job);
  read_shares(arguments, site, client, job);
  return job;
}

void check_job_fits(const JobRequest& job, const std::vector<slurm::Node>& site, const slurm::Client& client) {
  try {
    if (!site.empty()) check_against_nodes(job, site);
  } catch (const InputError&) {
    // A site's job_submit plugin may rewrite a request, so Slurm has the last word. Ours is the clearer message.
    const auto answer = client.test_submit(job.options());
    if (answer.is_no()) throw;
    // Slurm takes a job that is over the time limit, and then leaves it in the queue for ever.
    if (!answer.value.empty()) check_time_limit(job, slurm::nodes_in(site, answer.value), "partition " + answer.value);
  }
}

}  // namespace gputrain::launch

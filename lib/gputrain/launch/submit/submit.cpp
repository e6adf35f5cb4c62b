#include "gputrain/launch/submit/submit.h"

#include <algorithm>
#include <fmt/ranges.h>

#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/launch/code_record.h"
#include "gputrain/launch/command_change.h"
#include "gputrain/launch/controller/layout.h"
#include "gputrain/launch/own_launcher.h"
#include "gputrain/launch/rerun/own_outputs.h"
#include "gputrain/launch/submit/job_request.h"
#include "gputrain/launch/submit/program_check.h"
#include "gputrain/launch/submit/snapshot.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/launch_record.h"
#include "gputrain/runs/provenance.h"
#include "gputrain/runs/registry.h"
#include "gputrain/slurm/job.h"

namespace gputrain::launch {

namespace {

constexpr double kPatienceSeconds = 120;

// Slurm takes 4,096 characters for an array's indices.
constexpr std::size_t kMaxRange = 4000;
constexpr std::size_t kMaxRunLines = 100'000;

using Runs = std::map<int, BatchScript::Run>;

// "0-4,7".
std::string index_ranges(const Runs& runs) {
  std::vector<std::string> ranges;
  for (auto run = runs.begin(); run != runs.end(); ++run) {
    const int first = run->first;
    while (runs.contains(run->first + 1)) ++run;
    ranges.push_back(run->first == first ? std::to_string(first) : fmt::format("{}-{}", first, run->first));
  }
  return core::join(ranges, ",");
}

// A run keeps its place in the sweep as its index, unless Slurm could not take that.
Runs fit_into_array(const Runs& sweep, const slurm::Client& client) {
  const auto limit = core::parse_integer(client.settings()["MaxArraySize"]).value_or(INT32_MAX);
  if (std::ssize(sweep) > limit) {
    throw InputError(
        fmt::format("the sweep has {} runs left, but this cluster's MaxArraySize is {}", sweep.size(), limit),
        "divide it into smaller sweeps");
  }
  if (sweep.rbegin()->first < limit && index_ranges(sweep).size() <= kMaxRange) return sweep;
  Runs renumbered;
  for (const auto& [index, run] : sweep) renumbered.emplace(renumbered.size(), run);
  return renumbered;
}

std::string array_directive(const std::string& range, const cli::Arguments& arguments) {
  const auto percent = range.find('%');
  std::int64_t width =
      core::parse_integer(percent == std::string::npos ? "" : range.substr(percent + 1)).value_or(INT32_MAX);
  for (const char* name : {"max-array-width", "parallel"})
    width = std::min(width, arguments.integer(name, 1, INT32_MAX).value_or(width));
  return "--array=" + (width < INT32_MAX ? fmt::format("{}%{}", range.substr(0, percent), width) : range);
}

Command directives_for(const cli::Arguments& arguments, const RunRequest& request, const JobRequest& job,
                       const Path& folder, const std::string& array) {
  Command directives = {"--job-name=" +
                        (arguments.has("job-name") ? arguments.text("job-name") : short_name(request.program))};
  if (!array.empty()) directives.push_back(array_directive(array, arguments));
  directives.insert(
      directives.end(),
      {output_directive(folder / "logs", array.empty() ? "slurm-%j.log" : "slurm-%A_%a.log"), "--open-mode=append"});
  if (!job.passes("no-requeue")) directives.emplace_back("--requeue");
  // Slurm may send it a minute early, which in a short job would be at once. The launcher keeps a clock too.
  if (request.traits.resumable && !job.passes("signal") && job.time.value_or(Seconds::max()) >= Seconds(900))
    directives.emplace_back("--signal=B:USR1@120");

  return core::concatenated(directives, job.options());
}

Command run_options_for(cli::Arguments arguments, const RunRequest& request, const JobRequest& job,
                        const Environment& environment) {
  if (request.deadline) arguments.set("deadline", core::format_date(*request.deadline));
  arguments.set("mpi", mpi_plugin(request, job.nodes, job.gpus_per_node > 0, environment));
  if (!arguments.has("timeout") && environment.has("GPUTRAIN_TIMEOUT"))
    arguments.set("timeout", environment.text("GPUTRAIN_TIMEOUT"));
  const std::string ranks = job.ranks % job.nodes == 0 ? fmt::format("--ranks-per-node={}", job.ranks / job.nodes)
                                                       : fmt::format("--ranks={}", job.ranks);
  Command options = {ranks, fmt::format("--cpus-per-task={}", job.cpus_per_task)};
  // An exclusive job has its nodes' GPUs even if it asked for none.
  if (job.gpus_per_node == 0 && (arguments.has("gpus") || arguments.has("gpus-per-node")))
    options.emplace_back("--gpus=0");
  return core::concatenated(options, given_options(arguments, job_options()));
}

void check_not_queued(const std::map<int, runs::RunDirectory>& directories, const Environment& environment) {
  std::map<std::pair<std::string, std::string>, slurm::Client::Jobs> listed;  // by cluster and array
  for (const auto& [index, run] : directories) {
    const runs::Status status = run.status();
    const std::string& id = status.job_id;
    const std::pair array(status.cluster(), id.substr(0, id.find('_')));
    const bool may_be_queued = !id.empty() && !has_ended(status.state);
    if (may_be_queued && !listed.contains(array)) {
      const auto client = slurm::Client(environment, array.first).retrying_until(core::wall_time() + kPatienceSeconds);
      listed[array] = client.queue("--jobs=" + array.second).known().value_or(slurm::Client::Jobs{});
    }
    const slurm::Job job = may_be_queued ? listed[array][id] : slurm::Job{};
    const bool is_being_requeued = job.state == "COMPLETING" && status.state == runs::State::queued;
    if (run.is_live() || job.is_active() || is_being_requeued) {
      throw InputError(
          fmt::format("{} is already queued or running{}", run.path().string(), id.empty() ? "" : " as job " + id),
          "choose another --run-dir, or end it with `gputrain stop`");
    }
  }
}

// Throws, before anything is written, if a run refuses its new arguments.
std::map<int, CommandChange> check_commands(const BatchScript& script, const RunRequest& request,
                                            const Environment& environment) {
  std::map<int, CommandChange> changes;
  if (script.array == BatchScript::Array::same_program) {
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(script.script.parent_path(), missing)) {
      const runs::RunDirectory element(entry.path());
      if (!entry.path().filename().string().starts_with("task-")) continue;
      // Each element records the change itself, when it starts.
      if (const auto change = check_command(element, request.program, request, environment))
        warn_of_change(element, *change);
    }
    return changes;
  }
  for (const auto& [index, run] : script.runs) {
    if (auto change = check_command(runs::RunDirectory(run.directory), run.program, request, environment))
      changes[index] = std::move(*change);
  }
  return changes;
}

// The runs of a sweep share the long list of what they import. It is named by its content, so earlier runs keep theirs.
class SharedCode {
 public:
  explicit SharedCode(Path folder) : folder_(std::move(folder)) {}

  /// The file's path from a run's directory, or null.
  Json keep(const Json& checksums) {
    if (checksums.empty()) return nullptr;
    const auto [kept, is_new] = names_.try_emplace(&checksums);
    if (is_new) {
      const std::string text = formats::to_text(checksums, 2) + "\n";
      kept->second = fmt::format("code-{:.12}.json", formats::checksum_of(text));
      core::replace_file(folder_ / kept->second, text, core::Durability::cached);
    }
    return "../" + kept->second;
  }

 private:
  Path folder_;
  std::map<const Json*, std::string> names_;
};

// Gives each run its folder, its copies of code and settings, and its description.
void prepare_runs(BatchScript& script, const cli::Arguments& arguments,
                  const std::map<int, runs::RunDirectory>& directories, const std::map<int, CommandChange>& changes,
                  const Environment& environment) {
  const Path folder = script.script.parent_path();
  const bool is_sweep = script.array == BatchScript::Array::listed;
  // The runs of a sweep share one. Those that finished earlier keep theirs.
  const Path snapshot = folder / (is_sweep ? "snapshot-" + core::random_hex(3) : "snapshot");
  const Path earlier = arguments.has("snapshot-from") ? core::absolute_path(arguments.text("snapshot-from")) : Path();
  const bool takes_snapshot = arguments.flag("snapshot") && earlier.empty();
  const bool has_snapshot = takes_snapshot || !earlier.empty();
  if (has_snapshot) {
    warn_if_snapshot_is_bypassed(script.runs.begin()->second.program, as_in_job(environment));
    takes_snapshot ? take_snapshot(snapshot) : copy_snapshot(earlier, snapshot);
    script.variables[kSnapshotVariable] = snapshot;
    script.variables[kLiveCodeVariable] = script.working_directory;
  }
  Json facts = runs::provenance({}, environment);
  CodeReader code(as_in_job(environment), has_snapshot);
  const Command options = core::concatenated(given_options(arguments, submit_usage().options), arguments.unknown());
  SharedCode shared(folder);
  std::set<std::string> edited;
  for (auto& [index, run] : script.runs) {
    if (!earlier.empty()) run.program = with_moved_folder(run.program, earlier, snapshot);
    run.program = keep_config(takes_snapshot ? from_snapshot(run.program, snapshot) : run.program,
                              runs::RunDirectory(run.directory));
    if (!directories.contains(index)) continue;
    const runs::RunDirectory& directory = directories.at(index);
    core::make_directories(directory.logs());
    directory.clear_stop_request();
    if (changes.contains(index)) {
      warn_of_change(directory, changes.at(index));
      record_change(directory, changes.at(index));
    }
    if (runs::newest_step(directory) > 0) edited.merge(code.changed_files(directory, run.program));
    facts["command"] = runs::command_without_secrets(run.program, environment);
    facts["code"] = is_sweep ? code.named_code(run.program) : code.all_code(run.program);
    facts["shared_code"] = is_sweep ? shared.keep(code.imported_code(run.program)) : Json();
    facts["launch"] = runs::launch_json({"submit", options, run.directory, has_snapshot ? snapshot : Path()},
                                        run.program, environment);
    directory.describe(facts);
  }
  if (takes_snapshot) link_package_data(snapshot);
  if (!edited.empty()) {
    core::log_warning(
        fmt::format("changed since this run was last submitted or first started: {}", fmt::join(edited, ", ")),
        "it goes on from its checkpoint with the files as they are now");
  }
  if (is_sweep) core::sync_file_system(folder);
}

void write_script(BatchScript& script, const cli::Arguments& arguments) {
  if (const std::string lines = run_lines(script); lines.size() > kMaxRunLines) {
    // Named by its content, since a job that is queued already reads its own.
    script.runs_file = script.script.parent_path() / fmt::format("runs-{:.12}.sh", formats::checksum_of(lines));
    core::replace_file(script.runs_file, lines + "\n");
  }
  core::replace_file(script.script, script_text(script, arguments));
}

// Left to itself, sbatch lets these variables override the script.
Environment without_overrides(Environment environment, const Command& directives) {
  for (const std::string& directive : directives) {
    std::string name = core::replace_all(directive.substr(2, directive.find('=') - 2), "-", "_");
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
    environment.erase("SBATCH_" + (name == "TIME"    ? "TIMELIMIT"
                                   : name == "MEM"   ? "MEM_PER_NODE"
                                   : name == "ARRAY" ? "ARRAY_INX"
                                                     : name));
  }
  for (const char* name : {"SBATCH_GRES", "SBATCH_GPUS", "SBATCH_GPUS_PER_TASK", "SBATCH_NO_REQUEUE", "SBATCH_WAIT"})
    environment.erase(name);
  environment.erase_starting_with(kSnapshotVariable);  // that of a job which submits another
  return environment;
}

}  // namespace

BatchScript plan_job(const cli::Arguments& arguments, const RunRequest& request, const Path& folder,
                     const std::map<int, BatchScript::Run>& runs_of_sweep, const Environment& environment) {
  const slurm::Client there(environment, chosen_clusters(arguments, environment));
  const auto site = there.nodes();
  const JobRequest job = read_job_request(arguments, request.traits, site, there);
  const Runs sweep = runs_of_sweep.empty() ? Runs{} : fit_into_array(runs_of_sweep, there);
  std::vector<Command> commands;
  for (const auto& [index, run] : sweep) commands.push_back(run.program);
  if (sweep.empty()) commands.push_back(request.program);
  // A dry run may be for another machine. With modules, an environment or a container, the program may exist only
  // inside the job.
  if (!arguments.flag("dry-run") && !arguments.has("module") && !arguments.has("environment") &&
      request.container.empty()) {
    Environment for_check = environment;
    if (sweep.empty()) for_check.set("GPUTRAIN_RUN_DIR", folder);  // a run that goes on keeps its reading of the data
    check_program(commands, request, job, for_check);
  }
  check_own_launcher(request, {job.nodes, true}, environment);
  check_job_fits(job, site, there);
  const std::string array = sweep.empty() ? arguments.text("array") : index_ranges(sweep);
  std::map<std::string, std::string> variables;
  for (const char* name : {"GPUTRAIN_TRIAL", "GPUTRAIN_EXACT"}) {
    if (const auto value = environment.get(name)) variables[name] = *value;
  }
  if (!array.empty() && (!request.mirror.empty() || own_run_directory(request.program, request.traits))) {
    throw InputError("the runs of an array cannot share one mirror or one run directory",
                     "leave out --mirror, and give --run-dir before the two dashes");
  }
  using Array = BatchScript::Array;
  return {.directives = directives_for(arguments, request, job, folder, array),
          .script = folder / "job.sbatch",
          .working_directory = std::filesystem::current_path(),
          .launcher = core::own_executable(),
          .modules = arguments.all("module"),
          .environment = arguments.text("environment"),
          .run_options = run_options_for(arguments, request, job, environment),
          .runs = sweep.empty() ? std::map<int, BatchScript::Run>{{0, {folder, request.program}}} : sweep,
          .array = array.empty()   ? Array::none
                   : sweep.empty() ? Array::same_program
                                   : Array::listed,
          .variables = variables};
}

std::string script_text(const BatchScript& script, const cli::Arguments& arguments) {
  const Path file =
      arguments.has("template") ? Path(arguments.text("template")) : core::shared_files() / "slurm/job.sbatch";
  return render_script(core::replace_all(core::read_file(file), "\r\n", "\n"), script);
}

slurm::Submission queue_job(BatchScript script, const cli::Arguments& arguments, const RunRequest& request,
                            const Environment& environment) {
  const std::string draft = script_text(script, arguments);
  if (runs::without_secrets(draft, environment) != draft) {
    throw InputError("the command holds a secret from your environment, which would be written to the job's script",
                     "let the program read it from its variable, which the job inherits");
  }
  const Path folder = script.script.parent_path();
  const bool is_new = !std::filesystem::exists(folder);
  const bool is_sweep = script.array == BatchScript::Array::listed;
  // The elements of a plain array make their own directories. A sweep's are synced all at once.
  std::map<int, runs::RunDirectory> directories;
  for (const auto& [index, run] : script.runs) {
    if (script.array != BatchScript::Array::same_program)
      directories.try_emplace(index, run.directory, is_sweep ? core::Durability::cached : core::Durability::synced);
  }
  check_not_queued(directories, environment);
  const auto changes = check_commands(script, request, environment);
  try {
    core::make_directories(folder / "logs");
    prepare_runs(script, arguments, directories, changes, environment);
    write_script(script, arguments);
    const double before = core::wall_time();
    slurm::Submission job =
        slurm::Client(without_overrides(environment, script.directives), chosen_clusters(arguments, environment))
            .submit(script.script, {});
    for (const auto& [index, directory] : directories) {
      runs::remember_run(directory, environment);
      directory.update_status([&, element = is_sweep ? fmt::format("_{}", index) : ""](runs::Status& status) {
        if (status.updated < before) status.set_state(runs::State::queued);  // or else the job has started already
        status.set_job(job.id, element, job.cluster);
      });
    }
    return job;
  } catch (const Error& error) {
    // Unless Slurm has refused it, the job may exist.
    if (is_new && dynamic_cast<const slurm::JobUnknown*>(&error) == nullptr) core::try_remove(folder);
    for (const std::string& option : arguments.unknown()) {
      const std::string name = option.substr(0, option.find('='));
      const std::string refusal = error.what();
      if (refusal.find("unrecognized option") != std::string::npos && refusal.find(name) != std::string::npos)
        arguments.refuse_unknown(name);
    }
    throw;
  }
}

}  // namespace gputrain::launch

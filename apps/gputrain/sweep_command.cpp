#include <fcntl.h>
#include <set>
#include <thread>
#include <unistd.h>

#include "command.h"
#include "gputrain/cli/text_file.h"
#include "gputrain/cluster/cpus.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/insight/sweep_table.h"
#include "gputrain/launch/command_change.h"
#include "gputrain/launch/login_node.h"
#include "gputrain/launch/profile.h"
#include "gputrain/launch/submit/job_request.h"
#include "gputrain/launch/submit/program_check.h"
#include "gputrain/launch/submit/submit.h"
#include "gputrain/launch/sweep/local_runner.h"
#include "gputrain/launch/sweep/run_command.h"
#include "gputrain/launch/sweep/search.h"
#include "gputrain/launch/sweep/slurm_runner.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::app {

namespace {

constexpr std::size_t kMaxListMebibytes = 16;

using Runs = std::map<int, launch::BatchScript::Run>;
using Goal = std::optional<runs::MetricGoal>;

void check_sweep_options(const cli::Arguments& arguments) {
  const auto refuse_both = [&](const char* one, const char* other, const char* remedy) {
    if (arguments.has(one) && arguments.has(other))
      throw InputError(fmt::format("--{} does not go with --{}", one, other), remedy);
  };
  const auto require = [&](const char* option, const char* needed) {
    if (arguments.has(option) && !arguments.has(needed))
      throw InputError(fmt::format("--{} needs --{}", option, needed), "add that, or see `gputrain sweep --help`");
  };
  if (!arguments.flag("submit") && !arguments.unknown().empty()) arguments.refuse_unknown(arguments.unknown()[0]);
  refuse_both("csv", "json", "give one of them");
  if (!arguments.has("halving")) refuse_both("detach", "submit", "leave it out: the jobs go on without this command");
  refuse_both("preemptible", "submit", "leave it out: on a cluster, Slurm decides what is preempted");
  require("halving", "metric");
  require("halving-factor", "halving");
  require("random-seed", "random");
}

Goal sweep_goal(const cli::Arguments& arguments, const Path& folder) {
  if (!arguments.has("metric")) return sweep::read_goal(folder);
  runs::MetricGoal goal = runs::parse_goal(arguments.text("metric"), "--metric");
  if (goal.name == arguments.text("metric")) {
    core::log_notice(fmt::format("a {} {} counts as better; write --metric {} for the opposite",
                                 goal.is_max ? "higher" : "lower", goal.name,
                                 runs::MetricGoal{goal.name, !goal.is_max}.text()));
  }
  return goal;
}

std::vector<sweep::Settings> read_settings(const cli::Arguments& arguments, sweep::Quotes quotes) {
  std::vector<sweep::Settings> list;
  if (const std::string file = arguments.text("list"); !file.empty())
    list = sweep::parse_list(cli::read_text_file(file, kMaxListMebibytes), file, quotes);
  std::vector<sweep::Axis> axes;
  for (const std::string& text : arguments.all("set")) axes.push_back(sweep::parse_axis(text, quotes));
  std::optional<sweep::RandomSearch> random;
  if (const auto draws = arguments.integer("random", 1, sweep::kMaxRuns))
    random = {*draws, *arguments.integer("random-seed", 0, INT64_MAX)};
  return sweep::expand(list, axes, random);
}

std::vector<sweep::Run> plan_runs(const cli::Arguments& arguments, const launch::RunRequest& request,
                                  const Path& folder, const Environment& environment) {
  const auto interface =
      sweep::inspect_interface(request.program, request.traits, core::with_own_programs(environment));
  const auto all = read_settings(arguments, interface.uses_hydra ? sweep::Quotes::kept : sweep::Quotes::removed);
  sweep::check_places(request.program, all, interface);
  std::vector<sweep::Run> runs;
  std::set<std::string> names;
  for (const sweep::Settings& settings : all) {
    const std::string name = sweep::run_name(settings, interface.needs_plain_directory ? '-' : '=');
    if (!names.insert(name).second) throw InputError("the sweep has " + name + " twice", "list each setting once");
    // The checksum leaves the directory out, so that a sweep's folder can be moved.
    const Command program = sweep::with_settings(request.program, settings, interface);
    runs.push_back({{folder / name, settings, formats::checksum_of(core::shell_join(program))},
                    sweep::with_directory(program, folder / name)});
  }
  return runs;
}

Runs unfinished(const std::vector<sweep::Run>& all) {
  Runs runs;
  for (int index = 0; index < std::ssize(all); ++index) {
    if (!all[index].is_done()) runs[index] = {all[index].record.directory, all[index].program};
  }
  return runs;
}

// Here, since a run on this machine has no console, and a refusal must leave all of them as they are.
void check_runs(const Runs& runs, const launch::RunRequest& request, bool is_local, const Environment& environment) {
  std::vector<Command> commands;
  for (const auto& [index, run] : runs) {
    const runs::RunDirectory directory(run.directory);
    const auto change = launch::check_command(directory, run.program, request, environment);
    if (change && is_local) launch::warn_of_change(directory, *change);
    commands.push_back(run.program);
  }
  if (!is_local || !request.container.empty() || commands.empty()) return;
  core::require_program(request.program[0], core::with_own_programs(environment));
  if (!request.traits.uses_library || !request.stage.empty()) return;
  try {
    launch::check_program(commands, request, {}, environment);
  } catch (const InputError& error) {
    throw InputError("no run was started", error.remedy());
  }
}

std::optional<sweep::Halving> read_halving(const cli::Arguments& arguments, const launch::RunRequest& request) {
  const auto first_rung = arguments.integer("halving", 1, INT32_MAX);
  if (!first_rung) return std::nullopt;
  if (!request.traits.resumable && !request.traits.may_resume) {
    throw InputError("--halving pauses runs, but this program cannot resume",
                     "let it use gputrain.Run, or add --resumable if it saves and resumes by itself");
  }
  if (arguments.flag("submit") && arguments.flag("snapshot")) {
    throw InputError("--halving does not go with --snapshot, since each round would take another copy of the code",
                     "start the sweep in a copy of your folder, and without a snapshot");
  }
  return sweep::Halving{*first_rung, *arguments.integer("halving-factor", 2, 100)};
}

sweep::LocalRunner::Options local_options(const cli::Arguments& arguments, const launch::RunRequest& request,
                                          const Environment& environment) {
  launch::RunRequest check = request;
  const auto gpus_each = arguments.integer("gpus", 0, 1024);
  if (gpus_each == 0) check.gpus.count = 0;
  if (!environment.has("SLURM_JOB_ID")) launch::check_host_may_train(check, environment);
  const auto visible =
      gpus_each == 0 || environment.get("CUDA_VISIBLE_DEVICES") == "" ? 0 : std::ssize(cluster::list_gpus());
  const auto parallel =
      arguments.integer("parallel", 1, INT32_MAX)
          .value_or(std::max<std::int64_t>(visible / std::max<std::int64_t>(gpus_each.value_or(1), 1), 1));
  if (environment.has("SLURM_JOB_ID") && visible > 0 && parallel > 1) {
    throw InputError("inside a job the runs of a sweep would share its GPUs",
                     "add --submit, which gives each its own job, or --parallel 1");
  }
  Command options = launch::given_options(arguments, launch::job_options());
  options = core::concatenated(
      options, launch::given_options(arguments,
                                     {{"ranks", "N"}, {"cpus-per-task", "N"}, {"allow-login-node"}, {"preemptible"}}));
  options.insert(options.end(), {"--wait", fmt::format("--gpus={}", gpus_each.value_or(visible > 0 ? 1 : 0))});
  if (request.deadline) options.push_back("--deadline=" + core::format_date(*request.deadline));
  if (visible == 0 && !arguments.has("cpus-per-task")) {
    options.push_back(
        fmt::format("--cpus-per-task={}",
                    std::max<std::int64_t>(
                        cluster::usable_cpus() / parallel / arguments.integer("ranks", 1, 1024).value_or(1), 1)));
  }
  return {options, parallel, request.resumes_by_itself};
}

void detach_sweep(const Path& folder) {
  const Path file = folder / "sweep.log";
  const core::Descriptor log(::open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (!log) throw core::system_error("write " + file.string());
  core::log_notice(
      fmt::format("running in the background, with its log in {0}\n  compare: gputrain sweep --table {1}\n"
                  "  stop:    gputrain stop {1}",
                  file.string(), core::shell_quote(folder.string())));
  std::signal(SIGHUP, SIG_IGN);  // a logout may come before the child has left our session
  if (::daemon(1, 0) != 0) throw core::system_error("detach");
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(log.get(), stream);
}

slurm::Submission queue_array(const cli::Arguments& arguments, const launch::RunRequest& request, const Path& folder,
                              const std::vector<sweep::Run>& all, const Runs& runs, const Environment& environment) {
  slurm::Submission job = launch::queue_job(launch::plan_job(arguments, request, folder, runs, environment), arguments,
                                            request, environment);
  for (const auto& [index, run] : runs) {
    const sweep::Record& record = all[index].record;
    if (sweep::read_record(run.directory).command_checksum != record.command_checksum) sweep::write_record(record);
  }
  core::log_notice(fmt::format("queued {} as job array {}; to compare them: gputrain sweep --table {}",
                               core::counted(std::ssize(runs), "run"), job.id, core::shell_quote(folder.string())));
  return job;
}

int run_on_slurm(const cli::Arguments& arguments, const launch::RunRequest& request, const Path& folder,
                 const std::vector<sweep::Run>& all, const Runs& runs, const Environment& environment) {
  const auto [id, cluster] = queue_array(arguments, request, folder, all, runs, environment);
  if (!arguments.flag("wait")) return 0;
  const auto all_are = [&](const auto& wanted) {
    return std::ranges::all_of(
        runs, [&](const auto& run) { return wanted(runs::RunDirectory(run.second.directory).status().state); });
  };
  const auto is_in_queue = [](const auto& job) { return job.second.is_active() || job.second.state == "COMPLETING"; };
  // Slurm is asked rarely, and only for the sake of jobs that died without a word.
  for (int second = 1; !all_are(runs::has_ended); ++second) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    if (second % 60 != 0) continue;
    const auto jobs = slurm::Client(environment, cluster).queue("--jobs=" + id);
    if (!jobs.is_unknown() && std::ranges::none_of(jobs.value, is_in_queue)) break;
  }
  return all_are([](runs::State state) { return state == runs::State::finished; }) ? kExitFinished : kExitFailed;
}

int start_runs(const cli::Arguments& arguments, const launch::RunRequest& request, const Path& folder,
               const std::vector<sweep::Run>& all, const Goal& goal, const Environment& environment) {
  const bool is_local = !arguments.flag("submit");
  const Runs left = unfinished(all);
  const auto halving = read_halving(arguments, request);
  std::optional<sweep::LocalRunner::Options> options;
  if (is_local && !left.empty()) options = local_options(arguments, request, environment);
  check_runs(left, request, is_local, environment);
  if (!is_local && halving && !left.empty()) launch::plan_job(arguments, request, folder, left, environment);
  core::make_directories(folder);
  const auto lock = options || halving ? std::optional(sweep::lock_sweep(folder, all)) : std::nullopt;
  if (goal && arguments.has("metric")) sweep::write_goal(folder, *goal);
  for (const sweep::Run& run : all) run.prepare();
  if (left.empty()) return kExitFinished;
  if (!is_local && !halving) return run_on_slurm(arguments, request, folder, all, left, environment);
  if (arguments.flag("detach")) detach_sweep(folder);
  const auto submit = [&](const std::vector<std::size_t>& members) {
    Runs runs;
    for (const std::size_t i : members) runs[static_cast<int>(i)] = {all[i].record.directory, all[i].program};
    queue_array(arguments, request, folder, all, runs, environment);
  };
  std::unique_ptr<sweep::Runner> runner;
  if (options) runner = std::make_unique<sweep::LocalRunner>(folder, all, *options, environment);
  if (!options) runner = std::make_unique<sweep::SlurmRunner>(folder, all, submit, environment);
  return halving && goal ? runner->run_halving(*halving, *goal) : runner->run_all();
}

/// Gives the exit code of the sweep, which was `code` so far.
int print_table(const cli::Arguments& arguments, const std::vector<sweep::Record>& records, const Goal& goal, int code,
                const Environment& environment) {
  slurm::QueueCache queue(environment, false);
  const insight::SweepTable table(records, goal, arguments.flag("table") ? &queue : nullptr);
  fmt::print("{}", arguments.flag("json")  ? formats::to_text(table.json()) + "\n"
                   : arguments.flag("csv") ? table.csv()
                                           : core::format_table(table.cells()));
  std::fflush(stdout);
  const auto missing = table.missing_metric();
  if (!missing) return code;
  const bool was_only_queued =
      arguments.flag("submit") && !arguments.flag("wait") && !arguments.has("halving") && !arguments.flag("table");
  const auto has_finished = [](const Json& row) { return row["state"] == "finished"; };
  if (goal && !was_only_queued && (code == kExitFinished || std::ranges::any_of(table.json(), has_finished)))
    throw Error(*missing);
  core::log_warning(missing->what(), missing->remedy());
  return code;
}

int compare_folder(const cli::Arguments& arguments, const Environment& environment) {
  const bool is_named = arguments.rest().size() == 1 && !arguments.has("run-dir");
  const Path folder = is_named ? arguments.rest()[0] : arguments.text("run-dir");
  if (folder.empty()) throw InputError("--table needs the sweep's folder", "write: gputrain sweep --table FOLDER");
  const auto records = sweep::read_records(folder);
  if (records.empty())
    throw InputError(folder.string() + " holds no runs of a sweep", "give the --run-dir of the sweep");
  return print_table(arguments, records, sweep_goal(arguments, folder), kExitFinished, environment);
}

// Options may follow the folder, although they cannot follow a program.
cli::Arguments with_folder_last(const cli::Arguments& arguments) {
  const Command& rest = arguments.rest();
  Command line = launch::given_options(arguments, arguments.usage().options);
  line.insert(line.end(), rest.begin() + 1, rest.end());
  return {arguments.usage(), core::concatenated(line, {"--", rest[0]})};
}

int run_sweep(cli::Arguments& arguments, const Environment& environment) {
  const bool needs_only_folder = arguments.flag("table") && !arguments.has("set") && !arguments.has("list");
  if (needs_only_folder && arguments.rest().size() > 1 && !arguments.has("run-dir"))
    arguments = with_folder_last(arguments);
  check_sweep_options(arguments);
  if (needs_only_folder) return compare_folder(arguments, environment);
  if (!arguments.has("detach")) arguments.set("detach", "false");  // a profile means it for `gputrain run`
  launch::apply_profiles(arguments, environment);
  const launch::RunRequest request = launch::read_request(arguments, environment);
  if (!request.mirror.empty() || launch::own_run_directory(request.program, request.traits)) {
    throw InputError("the runs of a sweep cannot share one mirror or one run directory",
                     "leave out --mirror, and give --run-dir before the two dashes");
  }
  const Path folder = request.run_directory.value_or(runs::RunDirectory::fresh_path(request.runs_folder, "sweep"));
  const Goal goal = sweep_goal(arguments, folder);
  const auto all = plan_runs(arguments, request, folder, environment);
  if (arguments.flag("dry-run")) {
    const Runs runs = unfinished(all);
    if (arguments.flag("submit") && !runs.empty())
      fmt::print("{}", launch::script_text(launch::plan_job(arguments, request, folder, runs, environment), arguments));
    for (const auto& [index, run] : arguments.flag("submit") ? Runs{} : runs)
      fmt::print("{}\n", core::shell_join(run.program));
    return kExitFinished;
  }
  const int code =
      arguments.flag("table") ? kExitFinished : start_runs(arguments, request, folder, all, goal, environment);
  std::vector<sweep::Record> records;
  for (const sweep::Run& run : all)
    records.emplace_back(sweep::read_record(run.record.directory)).settings = run.record.settings;
  return print_table(arguments, records, goal, code, environment);
}

}  // namespace

Subcommand sweep_command() {
  cli::Usage usage = launch::submit_usage();
  std::erase_if(usage.options,
                [](const cli::Option& option) { return option.long_name() == "array" || option.name == "json"; });
  usage.options.insert(
      usage.options.begin(),
      {{"set", "NAME=A,B", "values to try; each goes where the program has {NAME}, or else is added as --NAME VALUE",
        "", true},
       {"list", "FILE", "one run a line, as in: lr=0.1 seed=2"},
       {"random", "N", "try N combinations at random; a value may then be uniform:A..B, log:A..B or int:A..B"},
       {"random-seed", "N", "chooses those combinations", "0"},
       {"metric", "NAME[:max|:min]", "rank the runs by their best value of this metric"},
       {"halving", "N", "pause each run when it has logged --metric N times; the better half goes on to 2N, and so on"},
       {"halving-factor", "N", "one in this many runs goes on, and this many times as far", "2"},
       {"detach", "", "go on in the background, also after logout"},
       {"preemptible", "", "let each run give its GPUs back when others wait, as with `gputrain run`"},
       {"parallel", "N", "how many runs at once (default: one for each GPU)"},
       {"submit", "", "queue the runs as a Slurm job array; --gpus and the like are then those of each"},
       {"wait", "", "with --submit, wait for the runs before showing the table"},
       {"table", "", "only compare the runs as they stand; this needs no more than the sweep's folder"},
       {"csv", "", "print the table as CSV"},
       {"allow-login-node", "", "train here even if this looks like a cluster's login node"},
       kJsonOption});
  usage.command = "gputrain sweep";
  usage.synopsis = "--set NAME=A,B... [OPTIONS] -- PROGRAM [ARGS...]";
  usage.summary =
      "Run a program with each of several settings, and compare the results.\nEach run has a folder in --run-dir. The "
      "same command resumes the unfinished ones.";
  usage.examples = {
      "gputrain sweep --run-dir runs/lr --set lr=0.01,0.001 --set seed=1,2 -- gputrain-train --model cnn --data "
      "cifar10",
      "gputrain sweep --run-dir runs/lr --list settings.txt --submit --gpus 1 --time 4h -- python train.py",
      "gputrain sweep --random 16 --set lr=log:1e-5..1e-2 --metric val/f1:max --halving 2 -- python train.py",
      "gputrain sweep --table --csv runs/lr"};
  return {usage, run_sweep};
}

}  // namespace gputrain::app

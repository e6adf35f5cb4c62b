#include "gputrain/train/run_logger.h"

#include <sys/ioctl.h>
#include <torch/version.h>
#include <unistd.h>

#include "gputrain/core/build_info.h"
#include "gputrain/core/log.h"
#include "gputrain/core/process.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/deadline.h"
#include "gputrain/runs/metrics.h"
#include "gputrain/runs/provenance.h"
#include "gputrain/runs/registry.h"
#include "gputrain/train/tuning.h"

namespace gputrain::train {

namespace {

int terminal_columns(const Environment& environment) {
  winsize size{};
  if (environment.text("TERM") == "dumb") return 0;
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0) return size.ws_col > 0 ? size.ws_col : 80;
  return static_cast<int>(environment.integer("GPUTRAIN_TERMINAL", 0, 65535).value_or(0));
}

// The numbers in a line of metrics that are worth a place in the log.
std::string figures_of(const Json& line) {
  constexpr std::array kLeftOut = {"step",         "time",       "step_seconds",   "compute_seconds",
                                   "data_seconds", "loss_scale", "peak_gpu_bytes", "communication_seconds",
                                   "val_samples",  "val_seconds"};
  constexpr std::array kOfTrainer = {"epoch", "loss", "lr", "samples_per_second"};
  const bool is_trainers = line.contains("samples_per_second") && line.contains("data_seconds");
  std::string text;
  for (const auto& [name, value] : line.items()) {
    const bool is_reading = name.starts_with("gpu") && std::isdigit(static_cast<unsigned char>(name[3])) != 0;
    if (is_reading || std::ranges::count(kLeftOut, name) > 0 ||
        (is_trainers && std::ranges::count(kOfTrainer, name) > 0))
      continue;
    const double number = value.is_number() ? value.get<double>() : NAN;
    text += is_trainers && name.starts_with("val_") ? fmt::format("  {} {:.4f}", name, number)
                                                    : fmt::format("  {} {:.4g}", name, number);
  }
  if (!is_trainers) return text;
  return fmt::format("  epoch {}  loss {:.4f}  {:.0f} samples/s{}", line["epoch"].dump(),
                     formats::field(line, "loss", double{NAN}), formats::field(line, "samples_per_second", 0.0), text);
}

}  // namespace

bool has_run_directory(const TrainerOptions& options, const Environment& environment) {
  return environment.get("GPUTRAIN_RUN_DIR") || !options.run_dir.empty() ||
         (environment.has("SLURM_STEP_ID") && !environment.has("SLURM_PTY_PORT"));
}

Path choose_run_directory(const TrainerOptions& options, const Environment& environment) {
  const auto given = environment.get("GPUTRAIN_RUN_DIR");
  if (given && (options.run_dir.empty() || environment.has("GPUTRAIN_TRIAL"))) return *given;
  if (given && environment.has("GPUTRAIN_LAUNCHER") &&
      core::absolute_path(options.run_dir) != core::absolute_path(*given)) {
    throw InputError(
        fmt::format("the program's run directory is {}, but the launcher's is {}", options.run_dir.string(), *given),
        "give the launcher the same one with --run-dir, or let the program leave it unset; several fits share one "
        "run directory, and TrainerOptions::fit_name names each one's folder in it");
  }
  if (!options.run_dir.empty()) return options.run_dir;
  const std::string name =
      options.settings.contains("model") ? options.settings.at("model") : core::own_executable().filename().string();
  if (!has_run_directory(options, environment)) return runs::RunDirectory::fresh_path("runs", Path(name).filename());
  return fmt::format("runs/{}-{}.{}", Path(name).filename().string(), environment.text("SLURM_JOB_ID"),
                     environment.text("SLURM_STEP_ID"));  // the same after a requeue
}

RunLogger::RunLogger(Group& group, const TrainerOptions& options, const Environment& environment, const Path& run,
                     std::string fit)
    : ranks_(group.communicator()),
      options_(options),
      channel_(ranks_.channel()),
      environment_(environment),
      has_launcher_(environment.has("GPUTRAIN_LAUNCHER")),
      run_(run),
      fit_name_(std::move(fit)),
      fit_(run_.fit(fit_name_)),
      columns_(terminal_columns(environment)),
      charts_(fit_) {
  if (has_launcher_) run_.write_as(environment.text(runs::kWriterVariable));
  run_.require_writer();
  run_.create();
  if (!has_launcher_) run_.lock(runs::RunDirectory::Role::controller);
  lock_ = run_.lock(runs::RunDirectory::Role::trainer);
  if (!has_launcher_) run_.become_writer();
  if (!fit_name_.empty()) {
    fit_.create();
    fit_.clear_stop_request();
    fit_lock_ = fit_.lock(runs::RunDirectory::Role::trainer);
  }
  const double now = core::wall_time();
  if (!options.deadline.empty()) deadline_ = core::parse_deadline(options.deadline, "the deadline", now);
  if (const auto job_end = has_launcher_ ? std::nullopt : environment.integer("SLURM_JOB_END_TIME", 0, INT64_MAX)) {
    deadline_ = std::min(deadline_.value_or(HUGE_VAL), static_cast<double>(*job_end));
  }
  if (!has_launcher_) {
    run_.clear_stop_request();
    core::copy_log_to(run_.logs() / "run.log");
    runs::remember_run(run_, environment);
  }
  channel_.on_failure([this](const Error& error) {
    if (!fit_name_.empty() && fit_.status().state == runs::State::running)
      fit_.set_state(runs::State::failed, error.what());
    run_.update_status([&](runs::Status& status) {
      status.failure = {error.what(), error.kind() != Error::Kind::fault};
      if (has_launcher_) return;
      if (error.exit_code() == kExitBadInput && status.state == runs::State::finished)
        return status.refuse_start(error.what());
      status.set_state(runs::State::failed, error.what());
    });
  });
}

RunLogger::~RunLogger() {
  channel_.on_failure({});
  thread_.reset();
  core::clear_transient();
}

void RunLogger::update_progress(const std::function<void(runs::Status&)>& change) const {
  if (fit_name_.empty()) return run_.update_status(change);
  runs::Status own;
  fit_.update_status([&](runs::Status& status) {
    change(status);
    own = status;
  });
  run_.update_status([&](runs::Status& status) {
    change(status);
    // The launcher tells from the first how early to stop.
    if (own.save_seconds > 0) status.save_seconds = own.save_seconds;
    status.checkpoint_time = std::max(status.checkpoint_time, own.checkpoint_time);
  });
}

void RunLogger::begin(const Json& settings, std::int64_t step, std::int64_t total_steps, std::int64_t checkpoint_bytes,
                      std::optional<torch::Dtype> precision) {
  step_ = step;
  total_steps_ = total_steps;
  Json facts = has_launcher_ ? Json::object() : runs::provenance(core::own_command(), environment_);
  facts["versions"] = {{"gputrain", core::version()}, {"libtorch", TORCH_VERSION}};
  if (fit_name_.empty()) facts["settings"] = settings;
  run_.describe(facts);
  const auto mark_running = [](runs::Status& status) {
    status.set_state(runs::State::running);
    status.host = core::host_name();
    status.pid = ::getpid();
  };
  if (!fit_name_.empty()) {
    fit_.describe({{"settings", settings}, {"versions", facts["versions"]}});
    fit_.update_status(mark_running);
  }
  update_progress([&](runs::Status& status) {
    status.step = step;
    status.total_steps = total_steps;
    status.world_size = ranks_.size();
    status.backend = ranks_.backend_name();
    status.resumable = status.trainer = true;
    status.checkpoint_bytes = checkpoint_bytes;
    status.failure = {};
    status.fit = fit_name_;
    status.saved_to_stop = false;
    if (has_launcher_) return;
    mark_running(status);
    status.job_id.clear();
    status.mirror = {};
  });

  const std::string commit = formats::text_field(facts, "git_commit");
  if (!fit_name_.empty()) {
    core::log_notice(fmt::format("fit {}, in {}", fit_name_, fit_.path().string()));
  } else if (!has_launcher_) {
    core::log_notice(
        fmt::format("run directory {}{}", run_.path().string(), commit.empty() ? "" : ", git commit " + commit));
  }
  announce(settings, precision);
  if (step > 0 && total_steps == 0) core::log_notice(fmt::format("resuming at step {}", step));
  if (step > 0 && step < total_steps) core::log_notice(fmt::format("resuming at step {} of {}", step, total_steps));
  if (!environment_.text(kWandbProjectVariable).empty() && !environment_.has("GPUTRAIN_TRIAL"))
    wandb_.emplace(fit_, environment_);
  thread_.emplace(Seconds(0.25), [this] { watch(); });
}

void RunLogger::announce(const Json& settings, std::optional<torch::Dtype> precision) const {
  const std::string device = ranks_.device().is_cpu()
                                 ? fmt::format("the CPU with {} each", core::counted(at::get_num_threads(), "thread"))
                                 : ranks_.gpu().name;
  core::log_notice(fmt::format("version {} on LibTorch {}: {} over {}, on {}{}", core::version(), TORCH_VERSION,
                               core::counted(ranks_.size(), "rank"), ranks_.backend_name(), device,
                               precision ? fmt::format(", in {}", precision_name(*precision)) : ""));
  std::vector<std::string> shown;
  for (const auto& [name, value] : settings.items()) {
    const bool is_digest = name == "parameters" || name == "earlier-fit" || name.ends_with("data");
    if (!is_digest && value != "" && value != "0" && value != "false")
      shown.push_back(name + "=" + value.get<std::string>());
  }
  if (!shown.empty()) core::log_notice("settings: " + core::join(shown, " "));
  core::log_notice(runs::tensorboard_advice(fit_, environment_.text("USER"),
                                            environment_.get("SLURM_SUBMIT_HOST").value_or(core::host_name())));
}

void RunLogger::at_step(std::int64_t step, Seconds took) {
  // The first steps are slow, and should soon be forgotten.
  const double share = step_seconds_ == 0 ? 1 : std::clamp(took.count() / 2, 0.02, 0.5);
  step_seconds_ = step_seconds_ + share * (took.count() - step_seconds_);
  step_ = step;
}

void RunLogger::draw_progress() const {
  const std::int64_t step = step_;
  const std::int64_t total = total_steps_;
  if (columns_ == 0 || step_seconds_ == 0 || step >= total) return;
  const double speed = static_cast<double>(options_.batch_size) / step_seconds_;
  const std::string figures =
      fmt::format(" {}/{}  {}{} left", step, total, speed > 0 ? fmt::format("{:.0f} samples/s  ", speed) : "",
                  core::format_duration(Seconds(static_cast<double>(total - step) * step_seconds_)));
  const std::int64_t width = std::clamp<std::int64_t>(columns_ - std::ssize(figures) - 3, 0, 40);
  const std::int64_t done = width * step / total;
  core::log_transient(
      ("[" + std::string(done, '#') + std::string(width - done, '.') + "]" + figures).substr(0, columns_ - 1));
}

void RunLogger::watch() {
  draw_progress();
  if (const auto request = run_.stop_request()) channel_.request(comm::Channel::kStop, request->reason);
  if (const auto request = fit_name_.empty() ? std::nullopt : fit_.stop_request())
    channel_.request(comm::Channel::kStop, request->reason);
  if (deadline_ && core::wall_time() + runs::stop_margin(run_.status()).count() >= *deadline_)
    channel_.request(comm::Channel::kStop, "the deadline");
  if (since_status_.elapsed() < Seconds(1)) return;
  since_status_.lap();
  update_progress([&](runs::Status& status) {
    status.step = step_;
    status.step_seconds = step_seconds_;
  });
  try {
    charts_.catch_up(Seconds(0.05));
  } catch (const std::exception&) {
    charts_ = runs::TensorBoardExport(fit_);  // it starts over next time; a full disk is reported by the next save
  }
}

void RunLogger::log(Json line, double seconds) {
  for (const GpuMonitor::Warning& warning : gpus_.add(line, channel_.gpu_readings(), seconds))
    core::log_warning(warning.text, warning.remedy);
  runs::append_metrics(fit_, line);
  const bool is_evaluation = line.contains("val_samples");
  if (columns_ > 0 && !is_evaluation && options_.batch_size > 0) return;  // the bar says it
  // A fast model would fill a log with lines.
  if (!is_evaluation && printed_ && printed_->elapsed() < Seconds(5)) return;
  printed_.emplace();
  const std::int64_t total = total_steps_;
  std::string text =
      fmt::format("step {}{}{}", line["step"].dump(), total > 0 ? fmt::format("/{}", total) : "", figures_of(line));
  if (line["step"] < total)
    text +=
        fmt::format("  {} left", core::format_duration(Seconds(static_cast<double>(total - step_) * step_seconds_)));
  core::log_line(text);
}

void RunLogger::end(runs::State state, const std::string& reason) {
  thread_.reset();
  charts_.finish();
  if (!has_launcher_) run_.clear_stop_request();
  update_progress([&](runs::Status& status) {
    status.step = step_;
    status.total_steps = total_steps_;
    if (!has_launcher_) status.set_state(state, reason);
  });
  if (has_launcher_ && !fit_name_.empty()) fit_.set_state(state, reason);
  if (!wandb_) return;
  channel_.enter("sending to W&B", true);
  wandb_->finish(state == runs::State::finished);
}

}  // namespace gputrain::train

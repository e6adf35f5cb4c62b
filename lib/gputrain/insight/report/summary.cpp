#include "gputrain/insight/report/summary.h"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>

#include "gputrain/core/text.h"
#include "gputrain/insight/plan/estimate.h"
#include "gputrain/insight/wording.h"
#include "gputrain/slurm/job.h"

namespace gputrain::insight {

namespace {

using runs::Attempt;

constexpr double kHeadroom = 1.25;

double length(const Attempt& attempt) { return attempt.ended - attempt.started; }

void add_results(const FitHistory& fit, Summary& summary) {
  const auto add = [&](const std::string& metric, const std::string& key, const std::string& label,
                       double (Series::*figure)() const, const auto& show) {
    const auto found = fit.series.find(metric);
    if (found == fit.series.end()) return;
    const double value = (found->second.*figure)();
    summary.figures[key] = value;
    summary.lines.emplace_back(label, show(value));
  };
  const auto plain = [](double value) { return fmt::format("{:.4g}", value); };
  const auto per_cent = [](double value) { return fmt::format("{:.2f}%", 100 * value); };
  add("loss", "loss", "last loss", &Series::last, plain);
  add("val_loss", "val_loss", "last validation loss", &Series::last, plain);
  add("val_accuracy", "val_accuracy", "last accuracy", &Series::last, per_cent);
  add("val_accuracy", "best_val_accuracy", "best accuracy", &Series::highest, per_cent);
  for (const auto& [name, series] : fit.series) {
    const bool is_ours = name == "val_loss" || name == "val_accuracy" || name == "val_samples" || name == "val_seconds";
    if (name.starts_with("val_") && !is_ours) add(name, name, "last " + name, &Series::last, plain);
  }
  const Json best = formats::object_field(fit.directory.description(), "best");
  if (const std::string name = "val_" + formats::text_field(best, "metric"); name != "val_accuracy") {
    add(name, "best_" + name, "best " + name,
        formats::text_field(best, "goal") == "max" ? &Series::highest : &Series::lowest, plain);
  }
  add("samples_per_second", "samples_per_second", "throughput", &Series::mean,
      [](double value) { return fmt::format("{:.0f} samples/s", value); });
  add("gpu0_utilization", "gpu_utilization", "GPU 0 utilization", &Series::mean,
      [](double value) { return fmt::format("{:.0f}%", value); });
}

void add_fits(const History& history, Summary& summary) {
  for (const FitHistory& fit : history.fits) {
    Summary own{{{"name", fit.name}}};
    add_results(fit, own);
    std::vector<std::string> results;
    results.reserve(own.lines.size());
    for (const auto& [label, value] : own.lines) results.push_back(fmt::format("{} {}", label, value));
    summary.figures["fits"].push_back(own.figures);
    summary.lines.emplace_back("fit " + fit.name, results.empty() ? "no results" : core::join(results, ", "));
  }
}

void add_commands(const Json& description, Summary& summary) {
  const Json earlier = formats::field(description, "earlier_commands", Json::array());
  if (earlier.empty()) return;
  const auto line = [](const Json& record) { return core::shell_join(formats::field(record, "command", Command{})); };
  for (std::size_t i = 0; i < earlier.size(); ++i) {
    const std::int64_t step = formats::count_field(earlier[i], "until_step");
    summary.lines.emplace_back(fmt::format("command {}", i + 1),
                               line(earlier[i]) + (step > 0 ? fmt::format("  (until step {})", step) : ""));
  }
  summary.lines.emplace_back("command now", line(description));
  summary.figures.update(
      {{"earlier_commands", earlier}, {"command", formats::field(description, "command", Command{})}});
}

void add_time(const History& history, const Prices& prices, Summary& summary) {
  double running = 0;
  double gpu_seconds = 0;
  Consumption used;
  for (const Attempt& attempt : history.attempts) {
    running += length(attempt);
    gpu_seconds += attempt.gpus * length(attempt);
    used.running_seconds += (attempt.gpus > 0 ? attempt.gpus : attempt.nodes) * length(attempt);
  }
  used.stopped_seconds = std::max(history.attempts.back().ended - history.attempts.front().started - running, 0.0);
  summary.figures.update({{"seconds", running},
                          {"seconds_between_attempts", used.stopped_seconds},
                          {"gpu_hours", gpu_seconds / 3600},
                          {"attempts", history.attempts.size()},
                          {"cost", prices.known() ? Json(prices.cost(used)) : Json()}});
  summary.lines.emplace_back(
      "time",
      fmt::format("{} in {}{}", duration(running), core::counted(std::ssize(history.attempts), "attempt"),
                  history.attempts.size() > 1 ? ", and " + duration(used.stopped_seconds) + " between them" : ""));
  Json parts = Json::object();
  std::vector<std::string> shares;
  double rest = running;
  const auto add = [&](const char* name, double seconds) {
    parts[name] = seconds;
    rest -= seconds;
    if (seconds > 0.005 * running) shares.push_back(fmt::format("{} {:.0f}%", name, 100 * seconds / running));
  };
  for (const auto& [name, metric] : {std::pair("compute", "compute_seconds"),
                                     {"data", "data_seconds"},
                                     {"communication", "communication_seconds"},
                                     {"evaluation", "val_seconds"}}) {
    if (const auto found = history.seconds.find(metric); found != history.seconds.end()) add(name, found->second);
  }
  add("other", std::max(rest, 0.0));
  summary.figures["time_spent"] = parts;
  if (parts.size() > 1 && running > 0) summary.lines.emplace_back("spent on", core::join(shares, ", "));
  if (gpu_seconds > 0) summary.lines.emplace_back("GPU-hours", fmt::format("{:.2f}", gpu_seconds / 3600));
  if (prices.known()) summary.lines.emplace_back("cost", prices.explain(used));
}

// Judges by the longest attempt that lived to count what it used.
void add_resources(const History& history, const RunState& now, Summary& summary) {
  const Attempt& longest = *std::ranges::max_element(
      history.attempts, {}, [](const Attempt& attempt) { return attempt.cpu_seconds > 0 ? length(attempt) : -1; });
  if (longest.cpu_seconds <= 0 || length(longest) <= 0) return;
  const double cpus = longest.cpu_seconds / length(longest);
  const double peak = std::ranges::max(history.attempts, {}, &Attempt::peak_bytes).peak_bytes;
  summary.figures["granted"] = {
      {"cpus", longest.cpus}, {"memory_bytes", longest.memory_bytes}, {"seconds", longest.limit_seconds}};
  summary.figures["used"] = {{"cpus", cpus}, {"memory_bytes", peak}, {"seconds", length(longest)}};
  summary.lines.emplace_back("CPUs", fmt::format("{:.1f} used of {:.0f}", cpus, longest.cpus));
  summary.lines.emplace_back("memory",
                             core::format_bytes(peak) + " used" +
                                 (longest.memory_bytes > 0 ? " of " + core::format_bytes(longest.memory_bytes) : ""));
  // Slurm gives a job without a limit a year.
  const bool is_limited = longest.limit_seconds > 0 && longest.limit_seconds < 360 * 86400.0;
  if (is_limited)
    summary.lines.emplace_back(
        "time limit", fmt::format("{} used of {}", duration(length(longest)), duration(longest.limit_seconds)));

  const double ranks = std::max(longest.ranks, 1);
  const bool starved =
      formats::field(summary.figures["time_spent"], "data", 0.0) > 0.1 * summary.figures["seconds"].get<double>();
  const double wanted = starved ? 2 * longest.cpus : std::min(cpus * kHeadroom, longest.cpus);
  // A run that was killed at its limit never showed what it needs.
  const auto says = [&](const char* words) { return now.reason.find(words) != std::string::npos; };
  const bool host_was_full = says("ran out of memory") || says("can't allocate memory") || says("bad_alloc");
  const double memory = host_was_full ? 2 * std::max(peak, longest.memory_bytes) : peak * kHeadroom;
  if (says("out of memory") && !host_was_full)
    summary.lines.emplace_back("GPU memory",
                               "it was full, and --mem does not add to it: use a smaller batch or a larger GPU");
  std::string advice = fmt::format("--cpus-per-task {:.0f} --mem {:.0f}G", std::max(std::ceil(wanted / ranks), 1.0),
                                   std::max(std::ceil(memory / std::max(longest.nodes, 1) / 0x1p30), 1.0));
  const auto step = static_cast<double>(now.recorded.step);
  const double scale = now.state == runs::State::finished ? 1
                       : step > 0                         ? static_cast<double>(now.recorded.total_steps) / step
                                                          : 0;
  if (scale > 0)
    advice +=
        " --time " + slurm::format_time_limit(Seconds(with_margin(summary.figures["seconds"].get<double>() * scale)));
  summary.figures["next_time"] = advice;
  summary.lines.emplace_back("ask next time", advice + (starved ? " (more CPUs, since it waited for data)" : ""));
}

}  // namespace

Summary summarize(const runs::RunDirectory& run, const RunState& now, const History& history, const Prices& prices) {
  const std::int64_t step = now.recorded.step;
  const std::int64_t total = now.recorded.total_steps;
  Summary summary{
      {{"run_dir", run.path().string()}, {"state", name_of(now.state)}, {"reason", now.reason}, {"step", step}},
      {{"state", name_of(now.state) + (now.reason.empty() ? "" : ": " + now.reason)},
       {"step", total > 0 ? fmt::format("{} of {}", step, total) : std::to_string(step)}}};
  add_commands(run.description(), summary);
  if (history.is_one_fit()) {
    add_results(history.fits[0], summary);
  } else {
    add_fits(history, summary);
  }
  for (std::size_t i = 0; i < history.evaluations.size(); ++i) {
    const runs::Evaluation& one = history.evaluations[i];
    summary.lines.emplace_back(fmt::format("evaluation {}", i + 1),
                               fmt::format("{:.2f}% of {} in {}, by {} at {}", 100 * one.accuracy,
                                           core::counted(one.samples, "image"), one.data, one.weights, one.date));
  }
  if (history.has_more_series)
    summary.lines.emplace_back("left out", fmt::format("the metrics beyond the first {}", History::kMaxSeries));
  if (history.attempts.empty()) return summary;
  const Attempt& last = history.attempts.back();
  summary.lines.emplace_back(
      "ran on",
      fmt::format("{} on {}", last.gpus > 0 ? core::counted(last.gpus, "GPU") : core::counted(last.ranks, "CPU rank"),
                  core::counted(last.nodes, "node")));
  add_time(history, prices, summary);
  add_resources(history, now, summary);
  return summary;
}

}  // namespace gputrain::insight

#include "gputrain/train/logged_values.h"

#include "gputrain/core/log.h"

namespace gputrain::train {

namespace {

// A graph needs the tensor to stay where it is, so it has its full size from the start.
constexpr std::int64_t kMostValues = 1024;

std::string name_in_metrics(const std::string& name, LoggedValues::Kind kind) {
  return kind == LoggedValues::Kind::count ? name + "_per_second" : name;
}

bool is_trainers_own(const std::string& name) {
  constexpr std::array kOwn = {"step",
                               "epoch",
                               "time",
                               "loss",
                               "lr",
                               "samples_per_second",
                               "step_seconds",
                               "compute_seconds",
                               "communication_seconds",
                               "data_seconds",
                               "loss_scale",
                               "peak_gpu_bytes"};
  const bool is_reading = name.starts_with("gpu") && std::isdigit(static_cast<unsigned char>(name[3])) != 0;
  return is_reading || name.starts_with("val_") || std::ranges::count(kOwn, name) > 0;
}

// The numbers travel as text, because JSON has no infinity.
double total_in(const Json& entry, const char* key) {
  return std::strtod(entry[key].get<std::string>().c_str(), nullptr);
}

}  // namespace

LoggedValues::LoggedValues(torch::Device device)
    : totals_(torch::zeros({kMostValues, 2}, torch::device(device).dtype(torch::kFloat64))) {}

torch::Tensor LoggedValues::row_of(const std::string& name, Kind kind) {
  if (const auto found = entries_.find(name); found != entries_.end()) {
    if (found->second.kind == kind) return totals_[found->second.row];
    throw InputError(fmt::format("'{:.80}' comes from both Trainer::log and Trainer::count", name), "rename one");
  }
  if (is_trainers_own(name))
    throw InputError(fmt::format("'{:.80}' is one of the Trainer's own metrics", name), "give your value another name");
  if (std::ssize(entries_) == kMostValues)
    throw InputError(fmt::format("the program logs values under more than {} names", kMostValues),
                     "use the same names at every step");
  return totals_[entries_.emplace(name, Entry{std::ssize(entries_), kind}).first->second.row];
}

void LoggedValues::add(const std::string& name, Kind kind, const Loss& value) {
  if (!is_recording_.has_value() && !std::exchange(has_warned_, true)) {
    core::log_warning(fmt::format("'{:.80}' is logged outside `fit`, so it does not reach the metrics", name),
                      "log it in the loss function, in on_step or in on_evaluation");
  }
  if (is_recording_ != true || !value.sum.defined()) return;
  if (name.empty()) throw InputError("a logged value has no name", "give it one");
  if (value.sum.numel() != 1 || value.weight.numel() != 1)
    throw InputError(fmt::format("the logged value '{:.80}' is not a single number", name), "log its sum or its mean");
  const torch::NoGradGuard no_grad;
  const torch::Tensor row = row_of(name_in_metrics(name, kind), kind);
  row[0].add_(value.sum.squeeze());
  row[1].add_(value.weight.squeeze());
}

Json LoggedValues::gather(comm::Channel& channel) const {
  Json mine = Json::object();
  const torch::Tensor totals = entries_.empty() ? torch::Tensor() : totals_.cpu();
  for (const auto& [name, entry] : entries_) {
    const double* pair = totals.const_data_ptr<double>() + 2 * entry.row;
    if (pair[0] == 0 && pair[1] == 0) continue;
    mine[name] = {{"sum", fmt::format("{}", pair[0])},
                  {"weight", fmt::format("{}", pair[1])},
                  {"is_count", entry.kind == Kind::count}};
  }
  Json gathered = Json::array();
  channel.gather_and_decide(mine, [&](const std::vector<Json>& all) {
    gathered = all;
    return Json();
  });
  return gathered;
}

void LoggedValues::restore(const Json& gathered, int rank, int ranks) {
  if (!entries_.empty()) totals_.zero_();
  for (auto theirs = static_cast<std::size_t>(rank); theirs < gathered.size(); theirs += ranks) {
    for (const auto& [name, entry] : gathered[theirs].items()) {
      const torch::Tensor row = row_of(name, entry["is_count"] == true ? Kind::count : Kind::mean);
      row[0].add_(total_in(entry, "sum"));
      row[1].add_(total_in(entry, "weight"));
    }
  }
}

Json LoggedValues::take(comm::Channel& channel, double seconds) {
  std::map<std::string, std::pair<double, double>> fractions;
  for (const Json& theirs : gather(channel)) {
    for (const auto& [name, entry] : theirs.items()) {
      auto& [sum, divisor] = fractions[name];
      sum += total_in(entry, "sum");
      divisor = entry["is_count"] == true ? seconds : divisor + total_in(entry, "weight");
    }
  }
  if (!entries_.empty()) totals_.zero_();
  Json values = Json::object();
  for (const auto& [name, fraction] : fractions) values[name] = fraction.first / fraction.second;
  return values;
}

}  // namespace gputrain::train

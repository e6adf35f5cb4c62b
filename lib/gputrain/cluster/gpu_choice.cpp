#include "gputrain/cluster/gpu_choice.h"

#include <algorithm>
#include <cstddef>
#include <fmt/format.h>
#include <sys/socket.h>

#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/core/log.h"
#include "gputrain/core/process.h"
#include "gputrain/core/socket.h"
#include "gputrain/core/text.h"

namespace gputrain::cluster {

namespace {

using Barred = std::map<std::string, std::string>;

struct Candidate {
  std::string entry;
  const Gpu* gpu = nullptr;  // null where the entry cannot be matched with a card
};

std::vector<Candidate> candidates_of(const std::vector<Gpu>& gpus, const Environment& environment) {
  std::vector<Candidate> candidates;
  const auto inherited = visible_gpus(environment);
  if (!inherited) {
    for (const Gpu& gpu : gpus) candidates.push_back({gpu.uuid.empty() ? std::to_string(gpu.index) : gpu.uuid, &gpu});
    return candidates;
  }
  for (const std::string& entry : *inherited) candidates.push_back({entry, card_of(entry, gpus, environment)});
  return candidates;
}

std::vector<Candidate> candidates_for(const GpuRequest& request, const std::vector<Gpu>& gpus,
                                      const Environment& environment) {
  std::vector<Candidate> candidates = candidates_of(gpus, environment);
  if (request.devices.empty()) return candidates;
  std::vector<Candidate> named;
  for (const int index : request.devices) {
    const auto found =
        std::ranges::find_if(candidates, [&](const Candidate& c) { return c.gpu && c.gpu->index == index; });
    if (found == candidates.end()) {
      throw InputError(fmt::format("GPU {} does not exist here, or is outside CUDA_VISIBLE_DEVICES", index),
                       "give --devices the numbers that nvidia-smi shows; on a machine with different cards, also set "
                       "CUDA_DEVICE_ORDER=PCI_BUS_ID");
    }
    if (found->gpu->uuid.empty())
      throw InputError(fmt::format("GPU {} does not answer", index),
                       "choose another, and tell the machine's administrator");
    named.push_back(*found);
  }
  return named;
}

void add(const Candidate& candidate, GpuChoice& choice) {
  choice.entries.push_back(candidate.entry);
  choice.cards.push_back(candidate.gpu == nullptr ? std::nullopt : std::optional(*candidate.gpu));
}

// Adds the candidate to the choice if it is free; otherwise says why it is not.
std::optional<std::string> take(const Candidate& candidate, const Barred& barred, GpuChoice& choice) {
  if (candidate.gpu == nullptr)
    return fmt::format("GPU {} cannot be matched with a card in nvidia-smi", candidate.entry);
  if (const auto reason = why_not_free(*candidate.gpu)) return fmt::format("GPU {} {}", candidate.gpu->index, *reason);
  if (const auto found = barred.find(candidate.gpu->uuid); found != barred.end())
    return fmt::format("GPU {} {}", candidate.gpu->index, found->second);
  core::Descriptor held = core::bind_abstract("gputrain-" + candidate.gpu->uuid, SOCK_STREAM);
  if (!held) return fmt::format("GPU {} {}", candidate.gpu->index, kClaimedByOther);
  add(candidate, choice);
  choice.claims.push_back(std::move(held));
  return std::nullopt;
}

GpuChoice take_named(const std::vector<Candidate>& named, bool force, bool has_driver, const Barred& barred) {
  GpuChoice choice;
  for (const Candidate& candidate : named) {
    const auto reason = take(candidate, barred, choice);
    if (!reason) continue;
    if (candidate.gpu != nullptr && !force) {
      throw GpusBusy(
          fmt::format("{} on {}", *reason, core::host_name()),
          "choose free GPUs with `gputrain run --gpus N`, add --wait, or add --force if you may share this one");
    }
    if (has_driver) core::log_warning(*reason + "; it is taken because you named it");
    add(candidate, choice);
  }
  return choice;
}

GpuChoice take_free(const std::vector<Candidate>& candidates, int count, const Barred& barred) {
  GpuChoice choice;
  std::vector<std::string> reasons;
  for (const Candidate& candidate : candidates) {
    if (std::ssize(choice.entries) == count) break;
    if (auto reason = take(candidate, barred, choice)) reasons.push_back(*reason);
  }
  const auto free = std::ssize(choice.entries);
  if (free >= std::max(count, 1)) return choice;
  if (std::ssize(candidates) < std::max(count, 1)) {
    throw InputError(
        fmt::format("{} requested, but {} can be seen on {}",
                    count == GpuRequest::kAll ? "GPUs" : core::counted(count, "GPU"),
                    candidates.empty() ? "none" : fmt::format("only {}", candidates.size()), core::host_name()),
        "ask for fewer, or see why with `gputrain doctor`");
  }
  throw GpusBusy(fmt::format("{} requested, but {} has {} free ({})",
                             count == GpuRequest::kAll ? "GPUs" : core::counted(count, "GPU"), core::host_name(), free,
                             core::join(reasons, "; ")),
                 free > 0 ? fmt::format("use --gpus {}, or --wait to start when enough are free", free)
                          : "add --wait to start when one is free, or train on the CPU with `gputrain run --gpus 0`");
}

}  // namespace

std::set<std::string> claimed_gpus() {
  constexpr std::string_view kMark = " @gputrain-";
  const std::string sockets = core::try_read_file("/proc/net/unix").value_or("");
  std::set<std::string> claimed;
  for (auto at = sockets.find(kMark); at != std::string::npos; at = sockets.find(kMark, at)) {
    at += kMark.size();
    claimed.insert(sockets.substr(at, sockets.find('\n', at) - at));
  }
  return claimed;
}

const Gpu* card_of(const std::string& entry, const std::vector<Gpu>& gpus, const Environment& environment) {
  // CUDA numbers the fastest card first, so its indices are NVML's only among equal cards.
  const bool same_order = environment.text("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" ||
                          std::ranges::all_of(gpus, [&](const Gpu& gpu) { return gpu.name == gpus[0].name; });
  const auto matches = [&](const Gpu& gpu) {
    return gpu.uuid.starts_with(entry) || (same_order && entry == std::to_string(gpu.index));
  };
  return std::ranges::count_if(gpus, matches) == 1 ? &*std::ranges::find_if(gpus, matches) : nullptr;
}

bool names_gpus(const GpuRequest& request, const Environment& environment) {
  return !request.devices.empty() || (!request.count && environment.has("CUDA_VISIBLE_DEVICES"));
}

std::vector<Gpu> list_gpus_for(const GpuRequest& request, const Environment& environment) {
  const auto inherited = visible_gpus(environment);
  return request.count == 0 || (inherited && inherited->empty()) ? std::vector<Gpu>{} : list_gpus();
}

GpuDemand demand_of(const GpuRequest& request, const std::vector<Gpu>& gpus, const Environment& environment) {
  GpuDemand demand;
  if (request.count == 0) return demand;
  for (const Candidate& candidate : candidates_for(request, gpus, environment)) {
    if (candidate.gpu != nullptr && !candidate.gpu->uuid.empty()) demand.cards.push_back(candidate.gpu->uuid);
  }
  const int count =
      names_gpus(request, environment) ? static_cast<int>(demand.cards.size()) : request.count.value_or(1);
  demand.count = std::max(count, 1);
  return demand;
}

GpuChoice choose_gpus(const GpuRequest& request, const std::vector<Gpu>& gpus, const Environment& environment,
                      const Barred& barred) {
  const std::vector<Candidate> candidates = candidates_for(request, gpus, environment);
  GpuChoice choice;
  if (names_gpus(request, environment)) {
    choice = take_named(candidates, request.force, !gpus.empty(), barred);
  } else if (request.count != 0 && (request.count || !candidates.empty())) {
    choice = take_free(candidates, request.count.value_or(1), barred);
  }
  choice.machine_gpus = static_cast<int>(gpus.size());
  return choice;
}

GpuChoice choose_gpus(const GpuRequest& request, const Environment& environment) {
  return choose_gpus(request, list_gpus_for(request, environment), environment);
}

}  // namespace gputrain::cluster

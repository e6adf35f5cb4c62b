#include "memory_report.h"

#include <fmt/format.h>

#include "gputrain/cluster/nvml.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"

namespace gputrain::app {

namespace {

using language::DecoderConfig;
using language::MemoryTerms;

// What is written on a card is roughly its gibibytes, of which the driver and ECC take a part.
constexpr std::array kUsualCards = {16, 24, 40, 48, 80, 141};
constexpr double kBytesOfNominalGigabyte = 1e9;

std::string advice_for(const DecoderConfig& config, const MemoryTerms& given, double bytes) {
  const auto fitting = language::terms_that_fit(config, given, bytes);
  if (!fitting)
    return given.lora_rank == 0 ? "use LoRA, or a lower --seq-len" : "use a lower --seq-len, or a smaller model";
  std::vector<std::string> options;
  if (fitting->half_precision != given.half_precision) options.emplace_back("--precision bf16");
  if (fitting->micro_batch != given.micro_batch)
    options.push_back(fmt::format("--micro-batch {}", fitting->micro_batch));
  if (fitting->recompute != given.recompute) options.emplace_back("--recompute");
  if (fitting->shard_parameters != given.shard_parameters) options.emplace_back("--shard-parameters");
  std::vector<std::string> steps;
  if (fitting->ranks != given.ranks) steps.push_back(fmt::format("use {} GPUs", fitting->ranks));
  if (!options.empty()) steps.push_back("add " + core::join(options, " "));
  if (steps.empty()) return "it fits";
  return fmt::format("{} (then {})", core::join(steps, " and "),
                     core::format_bytes(language::estimate_memory(config, *fitting).total()));
}

std::optional<cluster::Gpu> smallest_local_gpu() {
  try {
    std::vector<cluster::Gpu> gpus = cluster::list_gpus();
    std::erase_if(gpus, [](const cluster::Gpu& gpu) { return !gpu.total_bytes; });
    if (!gpus.empty()) return std::ranges::min(gpus, {}, &cluster::Gpu::total_bytes);
  } catch (const Error& error) {
    core::log_warning(error.what(), "the estimate is not compared with this machine's GPUs");
  }
  return std::nullopt;
}

}  // namespace

MemoryTerms memory_terms(const FinetuneRequest& request, const TrainerOptions& options, const DecoderConfig& config,
                         std::int64_t lora_rank, int ranks) {
  return {.ranks = ranks,
          .batch_size = options.batch_size,
          .micro_batch = options.micro_batch,
          .row_length = request.row_length_for(config),
          .lora_rank = lora_rank,
          .moments = (options.optimizer != "sgd" ? 2
                      : options.momentum > 0     ? 1
                                                 : 0) +
                     (options.ema_decay > 0 ? 1 : 0),
          .half_precision = options.precision != "fp32",
          .recompute = request.recompute,
          .shard_optimizer = options.shard_optimizer.value_or(false),
          .shard_parameters = options.shard_parameters};
}

void report_memory(const DecoderConfig& config, const MemoryTerms& terms, bool as_json) {
  const language::MemoryEstimate estimate = language::estimate_memory(config, terms);
  if (as_json) {
    fmt::print("{}\n", formats::to_text({{"parameters", language::count_parameters(config)},
                                         {"gpus", terms.ranks},
                                         {"gpu_bytes", std::llround(estimate.total())},
                                         {"weights_bytes", std::llround(estimate.weights)},
                                         {"state_bytes", std::llround(estimate.state)},
                                         {"activations_bytes", std::llround(estimate.activations)},
                                         {"overhead_bytes", std::llround(estimate.overhead)}}));
  }
  core::log_notice(fmt::format(
      "memory: about {} on each GPU, with {} and {}: weights {}, gradients and optimizer {}, activations {}, CUDA {}",
      core::format_bytes(estimate.total()), core::counted(terms.ranks, "GPU"),
      terms.half_precision ? "16 bits" : "fp32", core::format_bytes(estimate.weights),
      core::format_bytes(estimate.state), core::format_bytes(estimate.activations),
      core::format_bytes(estimate.overhead)));
  for (const int card : kUsualCards) {
    const double bytes = card * kBytesOfNominalGigabyte;
    const bool fits = estimate.total() <= bytes;
    core::log_line(
        fmt::format("  on cards of {} GB{}: {}", card, fits ? " or more" : "", advice_for(config, terms, bytes)));
    if (fits) break;
  }
  if (const auto gpu = smallest_local_gpu())
    warn_if_too_large(config, terms, "this machine's " + gpu->name, static_cast<double>(gpu->total_bytes.value_or(0)));
}

void warn_if_too_large(const DecoderConfig& config, const MemoryTerms& terms, const std::string& card, double bytes) {
  const double needed = language::estimate_memory(config, terms).total();
  if (needed <= bytes) return;
  core::log_warning(fmt::format("this run needs about {} on each GPU, and {} has {}", core::format_bytes(needed), card,
                                core::format_bytes(bytes)),
                    advice_for(config, terms, bytes));
}

}  // namespace gputrain::app

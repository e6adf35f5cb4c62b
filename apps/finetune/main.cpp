#include <fmt/format.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/hub.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/train/program/task.h"
#include "gputrain/train/settings.h"
#include "gputrain/train/tuning.h"
#include "language_data.h"
#include "memory_report.h"
#include "results.h"

namespace gputrain::app {

namespace {

// LoRA's rate would wreck a whole model.
constexpr double kFullFineTuningRate = 1e-5;

bool is_here(const char* option, const Path& path) {
  std::error_code unreadable;
  if (path.empty() || std::filesystem::exists(path, unreadable)) return true;
  core::log_warning(fmt::format("--{} {} does not exist on this machine", option, path.string()),
                    "correct it, unless it is on the compute nodes alone");
  return false;
}

bool has_weight_files(const Path& folder) {
  return std::ranges::any_of(std::filesystem::directory_iterator(folder), [](const auto& entry) {
    const std::string name = entry.path().filename();
    return name.find(".safetensors") != std::string::npos || name.starts_with("pytorch_model");
  });
}

// Without its prefix, a name on the Hub reads as the path of a folder.
constexpr const char* kHubPrefixHint = "a model on the Hugging Face Hub is written hf:ORG/NAME";

// An adapter fits every model of the same shape, so only the records in the files can tell a wrong one.
void check_base_model(const language::StoredModel& model, const language::Adapter& adapter, bool speaks) {
  if (adapter.tensors.empty()) return;
  const auto merged = model.metadata.find(kMergedAdapterKey);
  if (merged != model.metadata.end() && merged->second == language::sampled_digest(adapter.tensors)) {
    throw InputError(
        fmt::format("this adapter is already merged into {}, and would count twice", model.folder.string()),
        "leave out --adapter, or give its base model as --model");
  }
  const auto base = adapter.metadata.find(kBaseWeightsKey);
  if (speaks && base != adapter.metadata.end() && base->second != language::sampled_digest(model.tensors)) {
    core::log_warning(fmt::format("the adapter was trained on other weights than those in {}", model.folder.string()),
                      "its adapter_config.json names the base model; give that as --model");
  }
}

const models::Metadata& metadata_of(const language::StoredModel& model, const language::Adapter& adapter) {
  return adapter.tensors.empty() ? model.metadata : adapter.metadata;
}

std::map<std::string, std::string> settings_of(const FinetuneRequest& request, const language::StoredModel& model,
                                               const language::Adapter& adapter) {
  const std::string content = formats::to_text(model.config.json) + language::sampled_digest(model.tensors);
  return {{"model", formats::checksum_of(content).substr(0, 12)},
          {"adapter", adapter.tensors.empty() ? "" : language::sampled_digest(adapter.tensors)},
          {"lora-rank", std::to_string(adapter.rank)},
          {"lora-alpha", fmt::format("{}", adapter.alpha)},
          {"seq-len", std::to_string(request.row_length_for(model.config))},
          {"hold-out", fmt::format("{}", request.hold_out)}};
}

void introduce(const language::StoredModel& model, const language::Adapter& adapter, const language::Decoder& decoder) {
  std::int64_t trained = 0;
  for (const torch::Tensor& parameter : decoder.parameters())
    trained += parameter.requires_grad() ? parameter.numel() : 0;
  const auto millions = [](std::int64_t count) { return static_cast<double>(count) / 1e6; };
  core::log_notice(fmt::format(
      "model: {}, with {:.1f} million parameters; {}", model.folder.string(),
      millions(language::count_parameters(model.config)),
      adapter.rank == 0 ? "all are trained"
                        : fmt::format("LoRA of rank {} trains {:.2f} million", adapter.rank, millions(trained))));
  if (adapter.rank > 0 && formats::field(adapter.config, "lora_dropout", Json(0)) != 0)
    core::log_warning("the adapter's lora_dropout is not implemented, and training goes on without dropout");
}

void print_evaluation(const Trainer::Metrics& metrics, bool as_json) {
  const double loss = metrics.at("loss");
  const std::int64_t rows = std::llround(metrics.at("samples"));
  fmt::print("{}\n",
             as_json
                 ? formats::to_text({{"val_loss", loss}, {"val_perplexity", std::exp(loss)}, {"val_samples", rows}})
                 : fmt::format("val_loss {:.4f}  val_perplexity {:.2f}  val_samples {}", loss, std::exp(loss), rows));
}

class LanguageModelling : public Task {
 public:
  cli::Usage usage() const override { return finetune_usage(); }
  TrainerOptions defaults() const override {
    TrainerOptions options{.batch_size = 8, .optimizer = "adamw", .lr = 2e-4, .log_every = 10};
    options.fused_cpu = options.half_weights = options.skip_frozen = true;
    return options;
  }
  void check(const cli::Arguments& arguments, const TrainerOptions& options) override {
    request_ = read_request(arguments, options);
    options_ = options;
  }
  void warn_before_job(const cli::Arguments& arguments) const override;
  bool trains(const cli::Arguments& arguments) const override {
    return !arguments.flag("evaluate") && !arguments.has("merge");
  }
  bool can_shard_parameters() const override { return true; }
  int run(Group& group, const cli::Arguments& arguments, TrainerOptions options) override;

 private:
  FinetuneRequest request_;
  TrainerOptions options_;
};

void LanguageModelling::warn_before_job(const cli::Arguments& /*arguments*/) const {
  const auto environment = Environment::current();
  if (!datasets::is_hub_name(request_.model) && !is_here("model", request_.model))
    return core::log_line(fmt::format("  {}", kHubPrefixHint));
  const Path folder = datasets::resolve_model(request_.model, environment);
  const language::DecoderConfig config = language::read_decoder_config(folder);
  if (!is_here("adapter", request_.adapter)) return;
  const language::Adapter adapter = request_.open_adapter(config);
  if (request_.action == Action::train) {
    const auto ranks = static_cast<int>(core::parse_integer(environment.text("GPUTRAIN_CHECK_RANKS")).value_or(1));
    report_memory(config, memory_terms(request_, options_, config, adapter.rank, std::max(ranks, 1)), request_.json);
    if (!options_.groups.empty())
      train::check_trained_parameters(options_,
                                      language::Decoder(config, {.lora = adapter.options(), .shapes_only = true}));
  }
  if (!has_weight_files(folder))
    return core::log_warning(folder.string() + " has no weights, so the data is not checked either",
                             "a run needs them");
  const language::StoredModel model = language::read_model(folder, config);
  check_base_model(model, adapter, true);
  if (request_.action != Action::merge && is_here("data", request_.data) &&
      is_here("val-data", request_.validation_data))
    open_language_data(request_, folder, config, metadata_of(model, adapter), true);
}

int LanguageModelling::run(Group& group, const cli::Arguments& arguments, TrainerOptions options) {
  comm::Communicator& ranks = group.communicator();
  const bool leads = group.rank() == 0;
  const auto on_rank_zero = [&](const std::function<void()>& work) {
    ranks.channel().from_rank_zero([&] { return work(), Json(); });
  };
  const Path folder = datasets::resolve_model(request_.model, Environment::current());
  if (std::error_code unreadable; !std::filesystem::is_directory(folder, unreadable))
    throw InputError(fmt::format("--model {} is not a folder", folder.string()),
                     fmt::format("check the path; {}", kHubPrefixHint));
  language::StoredModel model = language::read_model(folder, language::read_decoder_config(folder));
  const language::Adapter adapter = request_.open_adapter(model.config);
  check_base_model(model, adapter, leads);
  if (request_.action == Action::merge) {
    on_rank_zero([&] { write_merged(request_, model, adapter, options.precision); });
    return kExitFinished;
  }
  const bool trains = request_.action == Action::train;
  const LanguageData data = open_language_data(request_, folder, model.config, metadata_of(model, adapter), leads);

  const torch::Dtype dtype = train::agree_on_precision(ranks, options.precision);
  const auto decoder =
      std::make_shared<language::Decoder>(model.config, language::DecoderOptions{.lora = adapter.options(),
                                                                                 .dtype = dtype,
                                                                                 .is_trained = trains,
                                                                                 .recompute = request_.recompute,
                                                                                 .capability = ranks.gpu().capability});
  if (leads && trains) introduce(model, adapter, *decoder);
  if (leads && trains && ranks.accelerator() != nullptr) {
    warn_if_too_large(model.config, memory_terms(request_, options, model.config, adapter.rank, group.size()),
                      "the " + ranks.gpu().name, static_cast<double>(ranks.gpu().total_bytes));
  }
  if (adapter.rank == 0 && !arguments.has("lr")) options.lr = kFullFineTuningRate;
  options.settings = settings_of(request_, model, adapter);
  // The Trainer's loss scale multiplies the sum. For a sum over thousands of tokens it would begin far too high, and
  // the first steps would be skipped. A power of two changes no rounding.
  const auto most_tokens = static_cast<double>(options.batch_size * request_.row_length_for(model.config));
  const double unit = dtype == torch::kFloat16 ? std::exp2(std::ceil(std::log2(most_tokens))) : 1;
  Trainer trainer(
      group, decoder,
      [&](const Batch& rows) {
        const language::TokenBatch batch = language::flatten_rows(rows, group.device());
        trainer.count("tokens", static_cast<double>(batch.tokens));
        return Loss(decoder->loss(batch) / unit, static_cast<double>(batch.targets.numel()) / unit);
      },
      options);
  language::load_decoder(*decoder, model, adapter.tensors, options.seed);
  models::Metadata record = data.record;
  if (adapter.rank > 0) record[kBaseWeightsKey] = language::sampled_digest(model.tensors);
  model.tensors.clear();  // which unmaps the files

  if (!trains) {
    const Trainer::Metrics metrics = trainer.evaluate(data.validation);
    if (leads) print_evaluation(metrics, request_.json);
    return kExitFinished;
  }
  trainer.describe_weights(record);
  const Trainer::Result result = trainer.fit(data.training, data.validation);
  if (result.finished) on_rank_zero([&] { write_result(result.run_dir, request_, model, adapter, dtype); });
  return result.exit_code();
}

}  // namespace

}  // namespace gputrain::app

int main(int argc, char** argv) {
  gputrain::app::LanguageModelling task;
  return gputrain::app::task_main(task, {argv + 1, argv + argc});
}

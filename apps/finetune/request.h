#pragma once

#include "gputrain/cli/options.h"
#include "gputrain/language/adapter.h"
#include "gputrain/train/trainer.h"

namespace gputrain::app {

cli::Usage finetune_usage();

enum class Action { train, evaluate, merge };

/// What a command line of gputrain-finetune asks for, besides the Trainer's options.
struct FinetuneRequest {
  Action action = Action::train;
  /// As it was written.
  std::string model;
  Path data;
  Path validation_data;
  Path chat_template;
  Path adapter;
  Path merge_into;
  std::optional<std::int64_t> row_length;
  std::optional<std::int64_t> lora_rank;
  std::optional<double> lora_alpha;
  /// The share of `data` that is not trained on.
  double hold_out = 0;
  bool recompute = false;
  bool json = false;

  std::int64_t row_length_for(const language::DecoderConfig& config) const;
  /// The adapter to start from, to evaluate or to merge. Its rank is 0 if there is none.
  language::Adapter open_adapter(const language::DecoderConfig& config) const;
};

/// Throws on each mistake that shows without opening a file.
FinetuneRequest read_request(const cli::Arguments& arguments, const TrainerOptions& options);

}  // namespace gputrain::app

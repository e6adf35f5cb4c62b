#include "language_data.h"

#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/token_cache.h"

namespace gputrain::app {

namespace {

using language::PackedRows;

void refuse_seen_examples(const FinetuneRequest& request, const models::Metadata& now, models::Metadata trained) {
  if (trained["training_data"] != now.at("training_data")) return;
  const double held_out = core::parse_number(trained["hold_out"]).value_or(0);
  if (request.hold_out <= held_out && trained["training_tokens"] == now.at("training_tokens")) return;
  throw InputError(fmt::format("these weights were trained on examples of {} that would now count as held out",
                               request.data.string()),
                   held_out > 0 ? fmt::format("use the run's --hold-out {} and --seq-len {}, or give --val-data",
                                              held_out, trained["seq_len"])
                                : "give the file to evaluate on as --val-data");
}

}  // namespace

LanguageData open_language_data(const FinetuneRequest& request, const Path& model,
                                const language::DecoderConfig& config, const models::Metadata& weights, bool speaks) {
  const bool trains = request.action == Action::train;
  const std::int64_t row_length = request.row_length_for(config);
  if (speaks && row_length > config.max_positions) {
    core::log_warning(
        fmt::format("--seq-len is {}, and the model was made for {} tokens", row_length, config.max_positions),
        "use at most that many, unless you mean to teach it longer texts");
  }
  const auto open = [&](const Path& file, bool with_example) {
    auto tokens = datasets::open_tokens({file, model, row_length, request.chat_template}, Environment::current());
    if (tokens->highest_token() >= config.vocabulary) {
      throw InputError(fmt::format("{} has the token {}, and the model's vocab_size is {}", file.string(),
                                   tokens->highest_token(), config.vocabulary),
                       "the tokenizer must be the model's own");
    }
    if (speaks) core::log_notice(core::trim(tokens->describe(file, with_example)));
    return tokens;
  };
  const auto rows_of = [&](const char* purpose, const auto& tokens, const std::vector<std::size_t>& examples) {
    auto rows = examples.empty() ? nullptr : std::make_shared<const PackedRows>(tokens, examples, row_length);
    if (speaks && rows) core::log_notice(fmt::format("{}: {}", purpose, rows->describe()));
    return rows;
  };

  LanguageData data;
  if (trains || request.validation_data.empty()) {
    const auto tokens = open(request.data, trains);
    const language::ExampleSplit split = language::split_examples(*tokens, request.hold_out);
    data.record = {{"training_data", tokens->fingerprint()},
                   {"training_tokens", std::to_string(tokens->counts().tokens)},
                   {"hold_out", fmt::format("{}", request.hold_out)},
                   {"seq_len", std::to_string(row_length)}};
    if (!trains) refuse_seen_examples(request, data.record, weights);
    if (trains) data.training = rows_of("training", tokens, split.training);
    data.validation = rows_of("held out", tokens, split.held_out);
    if (speaks && trains && !data.validation && request.hold_out > 0)
      core::log_warning("there are too few different examples to hold any out", "give --val-data to get a val_loss");
  }
  if (!request.validation_data.empty()) {
    const auto tokens = open(request.validation_data, false);
    data.validation = rows_of("validation", tokens, language::split_examples(*tokens, 0).training);
  }
  if (!trains && !data.validation) throw InputError("there is nothing to evaluate on", "give --val-data");
  return data;
}

}  // namespace gputrain::app

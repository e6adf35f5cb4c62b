#include "request.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/language/model_folder.h"

namespace gputrain::app {

namespace {

constexpr std::int64_t kDefaultRowLength = 1024;
constexpr std::int64_t kDefaultLoraRank = 16;
constexpr double kDefaultHoldOut = 0.05;

void check_combination(const cli::Arguments& arguments, const FinetuneRequest& request) {
  const auto refuse_if = [](bool holds, const char* message, const char* remedy) {
    if (holds) throw InputError(message, remedy);
  };
  const bool has_validation = !request.validation_data.empty();
  refuse_if(request.model.empty(), "--model is missing", "see `gputrain-finetune --help`");
  refuse_if(request.data.empty() &&
                (request.action == Action::train || (request.action == Action::evaluate && !has_validation)),
            "--data is missing", "see `gputrain-finetune --help`");
  refuse_if(arguments.has("merge") && arguments.flag("evaluate"), "--merge and --evaluate are both given",
            "merge first, and then evaluate the result as --model");
  refuse_if(request.action == Action::merge && (request.adapter.empty() || request.merge_into.empty()),
            "--merge needs --adapter and a folder", "write --adapter RUN/adapter --merge FOLDER");
  refuse_if(request.action == Action::evaluate && arguments.has("run-dir") && request.adapter.empty(),
            "--evaluate does not read the weights in --run-dir",
            "leave out --run-dir, and write --adapter RUN/adapter, or --model RUN/model if all weights were trained");
  refuse_if(arguments.has("adapter") && request.adapter.empty(), "--adapter is empty", "name a folder");
  refuse_if(has_validation && arguments.has("hold-out"), "--val-data and --hold-out are both given", "leave out one");
  refuse_if(request.lora_rank == 0 && !request.adapter.empty(), "--lora-rank 0 cannot start from --adapter",
            "make a plain model with --merge, and give that as --model");
  refuse_if(request.lora_rank == 0 && request.lora_alpha, "--lora-alpha has no meaning with --lora-rank 0",
            "leave it out");
}

}  // namespace

cli::Usage finetune_usage() {
  return {.command = "gputrain-finetune",
          .synopsis = "--model FOLDER|hf:ORG/NAME --data FILE [OPTIONS]",
          .summary =
              "Fine-tune a language model of the Llama family, with LoRA or in full.\nA sample, as for --batch-size, "
              "is one row of packed examples.",
          .options = {{"model", "FOLDER", "a Hugging Face model: its folder, or hf:ORG/NAME after `gputrain fetch`"},
                      {"data", "FILE", "JSON Lines with chats, prompts and completions, or text; or plain text"},
                      {"val-data", "FILE", "validate on this file, and train on all of --data"},
                      {"hold-out", "X",
                       "the share of --data to validate on (default: 0.05, or 0 with --val-data or --no-eval)"},
                      {"chat-template", "FILE", "a Jinja template to use in place of the model's own"},
                      {"seq-len", "N", "tokens in a row (default: 1024, or the model's limit if that is less)"},
                      {"lora-rank", "N", "0 trains all weights, and makes 1e-5 the default of --lr (default: 16)"},
                      {"lora-alpha", "X",
                       "an adapter's output is multiplied by this over the rank (default: twice the rank)"},
                      {"adapter", "FOLDER", "a LoRA adapter in PEFT's format, to start from, to evaluate or to merge"},
                      {"recompute", "", "activation checkpointing: less memory, more time"},
                      {"evaluate", "", "do not train: print the loss on the validation data"},
                      {"merge", "FOLDER", "do not train: write --model with --adapter merged in to this new folder"},
                      {"json", "", "print the result of --evaluate, or the memory estimate of --check, as JSON"}},
          .examples = {"gputrain-finetune --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --epochs 3",
                       "gputrain submit --gpus 4 --time 8h -- gputrain-finetune --model models/qwen --data chats.jsonl "
                       "--lora-rank 0",
                       "gputrain-finetune --model models/qwen --adapter runs/a/adapter --merge models/mine"}};
}

FinetuneRequest read_request(const cli::Arguments& arguments, const TrainerOptions& options) {
  FinetuneRequest request{.action = arguments.has("merge")       ? Action::merge
                                    : arguments.flag("evaluate") ? Action::evaluate
                                                                 : Action::train,
                          .model = arguments.text("model"),
                          .data = arguments.text("data"),
                          .validation_data = arguments.text("val-data"),
                          .chat_template = arguments.text("chat-template"),
                          .adapter = arguments.text("adapter"),
                          .merge_into = arguments.text("merge"),
                          .row_length = arguments.integer("seq-len", 2, 1 << 20),
                          .lora_rank = arguments.integer("lora-rank", 0, language::kHighestLoraRank),
                          .lora_alpha = arguments.number("lora-alpha", 1e-6, 1e6),
                          .recompute = arguments.flag("recompute"),
                          .json = arguments.flag("json")};
  const bool needs_none = !request.validation_data.empty() || (request.action == Action::train && options.no_eval);
  request.hold_out = arguments.number("hold-out", 0, 0.9).value_or(needs_none ? 0 : kDefaultHoldOut);
  check_combination(arguments, request);
  if (options.graph) {
    throw InputError("--graph needs steps of one shape, and the number of tokens differs from step to step",
                     "leave it out");
  }
  return request;
}

std::int64_t FinetuneRequest::row_length_for(const language::DecoderConfig& config) const {
  return row_length.value_or(std::clamp<std::int64_t>(config.max_positions, 2, kDefaultRowLength));
}

language::Adapter FinetuneRequest::open_adapter(const language::DecoderConfig& config) const {
  if (adapter.empty()) {
    const std::int64_t rank = action == Action::train ? lora_rank.value_or(kDefaultLoraRank) : 0;
    return rank == 0 ? language::Adapter{} : language::new_adapter(rank, lora_alpha.value_or(2 * rank));
  }
  language::Adapter stored = language::read_adapter(adapter);
  if (lora_rank.value_or(stored.rank) != stored.rank || lora_alpha.value_or(stored.alpha) != stored.alpha) {
    throw InputError(fmt::format("{} has the rank {} and the alpha {}", adapter.string(), stored.rank, stored.alpha),
                     "leave out --lora-rank and --lora-alpha");
  }
  language::check_adapter_fits(stored, config);
  return stored;
}

}  // namespace gputrain::app

#include "results.h"

#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/datasets/hub.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::app {

namespace {

// So that AutoPeftModelForCausalLM finds the base model by itself.
void name_base_model(Json& config, const std::string& written, const Path& folder) {
  const bool is_on_hub = datasets::is_hub_name(written);
  const std::string name = written.substr(written.find(':') + 1);
  config["base_model_name_or_path"] = is_on_hub ? name.substr(0, name.find('@')) : core::absolute_path(folder).string();
  config["revision"] = is_on_hub ? Json(folder.filename().string()) : Json();
}

void add_tokenizer(const FinetuneRequest& request, const Path& base, const Path& folder) {
  language::copy_tokenizer(base, folder);
  // The template that the weights were trained with.
  const Path chat_template = !request.chat_template.empty()    ? request.chat_template
                             : request.action == Action::merge ? request.adapter / "chat_template.jinja"
                                                               : Path();
  if (std::filesystem::exists(chat_template))
    core::replace_file(folder / "chat_template.jinja", core::read_file(chat_template));
}

}  // namespace

void write_result(const Path& run, const FinetuneRequest& request, language::StoredModel base,
                  language::Adapter adapter, torch::Dtype dtype) {
  models::TensorFile trained = models::read_tensors(runs::RunDirectory(run).final_weights());
  const bool is_adapter = adapter.rank > 0;
  std::erase_if(trained.tensors,
                [&](const auto& entry) { return language::is_lora_parameter(entry.first) != is_adapter; });
  (is_adapter ? adapter.tensors : base.tensors) = std::move(trained.tensors);
  adapter.metadata = base.metadata = trained.metadata;
  name_base_model(adapter.config, request.model, base.folder);
  adapter.config["lora_dropout"] = 0.0;
  const Path folder = run / (is_adapter ? "adapter" : "model");
  language::replace_folder(folder, [&](const Path& partial) {
    if (is_adapter) {
      language::write_adapter(adapter, partial);
    } else {
      language::write_model(base, {}, dtype, partial);
    }
    add_tokenizer(request, base.folder, partial);
  });
  core::log_notice(fmt::format("{} loads with {}.from_pretrained", folder.string(),
                               is_adapter ? "PeftModel" : "AutoModelForCausalLM"));
}

void write_merged(const FinetuneRequest& request, language::StoredModel base, const language::Adapter& adapter,
                  const std::string& precision) {
  const Path folder = core::absolute_path(request.merge_into);
  if (std::filesystem::exists(folder) && !(std::filesystem::is_directory(folder) && std::filesystem::is_empty(folder)))
    throw InputError(folder.string() + " exists already", "give --merge a new folder");
  const torch::Dtype dtype = precision == "auto"   ? base.tensors.at("model.embed_tokens.weight").scalar_type()
                             : precision == "bf16" ? torch::kBFloat16
                             : precision == "fp16" ? torch::kFloat16
                                                   : torch::kFloat32;
  base.metadata = adapter.metadata;
  base.metadata[kMergedAdapterKey] = language::sampled_digest(adapter.tensors);
  double rounding = 0;
  language::replace_folder(folder, [&](const Path& partial) {
    rounding = language::write_model(base, adapter, dtype, partial);
    add_tokenizer(request, base.folder, partial);
  });
  // Rounding takes about the square of this share from the change.
  constexpr double kHarmlessRounding = 0.1;
  if (rounding > kHarmlessRounding) {
    core::log_warning(
        fmt::format("the rounding error of {} is {:.0f}% of the adapter's change, so the merged model may be worse",
                    c10::getDtypeNames(dtype).first, 100 * rounding),
        "keep using the adapter, or merge with --precision fp32 and use the result in float32");
  }
  core::log_notice(folder.string() + " loads with AutoModelForCausalLM.from_pretrained");
}

}  // namespace gputrain::app

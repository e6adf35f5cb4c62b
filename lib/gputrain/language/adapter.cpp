#include "gputrain/language/adapter.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/language/settings_file.h"

namespace gputrain::language {

namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

}  // namespace

bool is_lora_parameter(const std::string& name) {
  return name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight");
}

LoraOptions Adapter::options() const {
  if (tensors.empty()) return {rank, scale};
  return {rank, scale, [all = tensors](const std::string& layer) { return all.contains(layer + ".lora_A.weight"); }};
}

Adapter new_adapter(std::int64_t rank, double alpha) {
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"r", rank},
                       {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
                       {"lora_dropout", 0.0},
                       {"bias", "none"},
                       {"inference_mode", true},
                       {"target_modules", core::words_of("q_proj k_proj v_proj o_proj gate_proj up_proj down_proj")}};
  return {config, rank, alpha, alpha / static_cast<double>(rank)};
}

Adapter read_adapter(const Path& folder) {
  if (!std::filesystem::exists(folder / kAdapterConfig)) {
    throw InputError(fmt::format("{} has no {}", folder.string(), kAdapterConfig),
                     "name the folder `adapter` of a finished run, or one that PEFT has saved");
  }
  SettingsFile file(folder / kAdapterConfig);
  file.choice("peft_type", {"LORA"});
  file.allow_only("task_type", {"CAUSAL_LM"});
  file.allow_only("bias", {"none"});
  // The other ways, such as PiSSA, change the base model too.
  file.allow_only("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  Adapter adapter{file.json(), file.integer("r", 1, kHighestLoraRank, 8), file.positive("lora_alpha", 8)};
  const auto rank = static_cast<double>(adapter.rank);
  adapter.scale = adapter.alpha / (file.flag("use_rslora") ? std::sqrt(rank) : rank);
  // The tensors show which layers have an adapter.
  file.ignore({"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"});
  file.ignore(
      core::words_of("base_model_name_or_path revision inference_mode auto_mapping peft_version lora_dropout "
                     "megatron_core qalora_group_size eva_config runtime_config"));
  file.refuse_the_rest();

  const Path weights = folder / (std::filesystem::exists(folder / "adapter_model.bin") &&
                                         !std::filesystem::exists(folder / kAdapterWeights)
                                     ? "adapter_model.bin"
                                     : kAdapterWeights);
  models::TensorFile stored = models::read_model_tensors(weights);
  if (stored.tensors.empty()) throw InputError(weights.string() + " has no tensors", "save the adapter again");
  for (const auto& [name, tensor] : stored.tensors) {
    if (!name.starts_with(kPeftPrefix) || !is_lora_parameter(name)) {
      throw InputError(fmt::format("{} holds {:.200}, which gputrain does not implement", weights.string(), name),
                       "merge this adapter with PEFT, and give the result as --model");
    }
    adapter.tensors[name.substr(kPeftPrefix.size())] = tensor;
  }
  adapter.metadata = std::move(stored.metadata);
  return adapter;
}

void write_adapter(const Adapter& adapter, const Path& folder) {
  models::Tensors named;
  for (const auto& [name, tensor] : adapter.tensors) named[std::string(kPeftPrefix) + name] = tensor;
  core::replace_file(folder / kAdapterWeights, [&](core::OutputFile& file) {
    models::write_tensors(named, adapter.metadata, [&](std::string_view piece) { file.write(piece); });
  });
  core::replace_file(folder / kAdapterConfig, formats::to_text(adapter.config, 2) + "\n");
}

torch::Tensor merged_weight(const Adapter& adapter, const std::string& name, const torch::Tensor& weight) {
  const std::string layer = name.substr(0, name.rfind('.'));
  if (!name.ends_with(".weight") || !adapter.tensors.contains(layer + ".lora_A.weight")) return weight;
  const auto factor = [&](const char* which) { return adapter.tensors.at(layer + which).to(torch::kFloat32); };
  return weight.to(torch::kFloat32).addmm(factor(".lora_B.weight"), factor(".lora_A.weight"), 1, adapter.scale);
}

}  // namespace gputrain::language

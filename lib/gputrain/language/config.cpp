#include "gputrain/language/config.h"

#include <cmath>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/language/settings_file.h"

namespace gputrain::language {

namespace {

// Far above any real model, and low enough that no count of parameters overflows.
constexpr std::int64_t kWidest = 1 << 22;
constexpr std::int64_t kMostLayersOrHeads = 1 << 10;

/// What `transformers` assumes where config.json is silent. 0 follows from other settings.
struct Family {
  const char* architecture;
  std::int64_t kv_heads;
  std::int64_t head_size;
  std::int64_t max_positions;
};

const std::map<std::string, Family>& families() {
  static const std::map<std::string, Family> table = {{"llama", {"LlamaForCausalLM", 0, 0, 2048}},
                                                      {"mistral", {"MistralForCausalLM", 8, 0, 131072}},
                                                      {"qwen2", {"Qwen2ForCausalLM", 32, 0, 32768}},
                                                      {"qwen3", {"Qwen3ForCausalLM", 32, 128, 32768}}};
  return table;
}

// They are about storage, generation or the program that wrote the file.
void ignore_bookkeeping(SettingsFile& file) {
  file.ignore(core::words_of(
      "_name_or_path _commit_hash _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled "
      "_from_model_config attn_implementation transformers_version transformers.js_config unsloth_version "
      "unsloth_fixed is_llama_config torch_dtype dtype use_cache initializer_range pretraining_tp "
      "gradient_checkpointing bos_token_id eos_token_id unk_token_id tokenizer_class return_dict output_attentions "
      "output_hidden_states id2label label2id chunk_size_feed_forward max_length max_sequence_length do_sample "
      "temperature top_k top_p repetition_penalty"));
}

RotaryConfig read_rotary(SettingsFile& file, std::int64_t max_positions) {
  using Scaling = RotaryConfig::Scaling;
  // transformers 4 wrote the first, and 5 writes the second.
  file.ignore({"rope_scaling", "rope_parameters"});
  const bool is_older = file.has("rope_scaling") && !file.json()["rope_scaling"].empty();
  SettingsFile rope = file.object(is_older ? "rope_scaling" : "rope_parameters");
  const std::string type =
      rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", "linear", "llama3", "yarn"}, "default");
  rope.ignore({"type"});
  for (SettingsFile* each : {&file, &rope}) each->allow_only("partial_rotary_factor", {1});
  RotaryConfig rotary{.theta = rope.positive("rope_theta", file.positive("rope_theta", 10000))};
  if (type != "default") {
    rotary.scaling = type == "linear" ? Scaling::linear : type == "llama3" ? Scaling::llama3 : Scaling::yarn;
    rotary.factor = rope.positive("factor");
    rotary.original_positions = rope.positive("original_max_position_embeddings", max_positions);
  }
  if (rotary.scaling == Scaling::llama3) {
    rotary.low_freq_factor = rope.positive("low_freq_factor");
    rotary.high_freq_factor = rope.positive("high_freq_factor");
  }
  if (rotary.scaling == Scaling::yarn) {
    rotary.beta_fast = rope.positive("beta_fast", 32);
    rotary.beta_slow = rope.positive("beta_slow", 1);
    rotary.truncate = rope.flag("truncate", true);
    rotary.attention_factor = rope.positive("attention_factor", 1 + 0.1 * std::log(std::max(rotary.factor, 1.0)));
  }
  rope.refuse_the_rest();
  return rotary;
}

std::vector<std::int64_t> read_windows(SettingsFile& file, const std::string& type, std::int64_t layers) {
  std::vector<std::int64_t> windows(layers, 0);
  if (type == "llama") return windows;
  // Null means that there is no window, and a missing key means the default.
  const bool is_on = (type == "mistral" || file.flag("use_sliding_window")) &&
                     (file.has("sliding_window") || !file.json().contains("sliding_window"));
  file.ignore({"sliding_window"});
  const std::int64_t window = is_on ? file.integer("sliding_window", 1, INT32_MAX, 4096) : 0;
  const std::int64_t full_layers = type == "mistral" ? 0 : file.integer("max_window_layers", 0, INT32_MAX, 28);
  std::fill(windows.begin() + std::min(full_layers, layers), windows.end(), window);
  if (type == "mistral" || !file.has("layer_types")) return windows;

  file.ignore({"layer_types"});
  const Json& kinds = file.json()["layer_types"];
  for (std::size_t layer = 0; layer < windows.size(); ++layer) {
    const Json kind = kinds.is_array() && kinds.size() == windows.size() ? kinds[layer] : Json();
    if (kind != "full_attention" && (kind != "sliding_attention" || !is_on))
      file.refuse("layer_types", "each layer needs full_attention, or sliding_attention with use_sliding_window");
    windows[layer] = kind == "full_attention" ? 0 : window;
  }
  return windows;
}

}  // namespace

DecoderConfig read_decoder_config(const Path& folder) {
  if (!std::filesystem::exists(folder / "config.json") && std::filesystem::exists(folder / "adapter_config.json")) {
    throw InputError(folder.string() + " holds an adapter, not a whole model",
                     "give it as --adapter, and its base model as --model");
  }
  SettingsFile file(folder / "config.json");
  const std::string type = file.choice("model_type", {"llama", "mistral", "qwen2", "qwen3"});
  const Family& family = families().at(type);
  file.allow_only("architectures", {Json::array({family.architecture})});
  file.allow_only("hidden_act", {"silu", "swish"});
  file.allow_only("attention_dropout", {0});
  if (file.has("quantization_config")) file.refuse("quantization_config", "use the model that it was quantized from");

  DecoderConfig config{.vocabulary = file.integer("vocab_size", 2, kWidest),
                       .hidden = file.integer("hidden_size", 1, kWidest),
                       .intermediate = file.integer("intermediate_size", 1, kWidest),
                       .layers = file.integer("num_hidden_layers", 1, kMostLayersOrHeads),
                       .heads = file.integer("num_attention_heads", 1, kMostLayersOrHeads)};
  const bool has_own_default = family.kv_heads > 0 && !file.json().contains("num_key_value_heads");
  config.kv_heads =
      file.integer("num_key_value_heads", 1, config.heads, has_own_default ? family.kv_heads : config.heads);
  if (config.heads % config.kv_heads != 0) file.refuse("num_key_value_heads", "it must divide num_attention_heads");
  config.head_size = file.integer("head_dim", 2, kMostLayersOrHeads,
                                  family.head_size > 0 ? family.head_size : config.hidden / config.heads);
  if (config.head_size % 2 != 0) file.refuse("head_dim", "the size of a head must be even");
  config.max_positions = file.integer("max_position_embeddings", 1, INT32_MAX, family.max_positions);
  file.ignore({"pad_token_id"});
  if (file.has("pad_token_id")) {
    config.pad_token = (file.integer("pad_token_id", -config.vocabulary, config.vocabulary - 1) + config.vocabulary) %
                       config.vocabulary;
  }
  config.norm_eps = file.json().contains("rms_norm_eps") ? file.positive("rms_norm_eps") : 1e-6;
  config.tied_embeddings = file.flag("tie_word_embeddings");
  config.output_bias = (type == "llama" || type == "qwen3") && file.flag("attention_bias");
  config.qkv_bias = config.output_bias || type == "qwen2";
  config.mlp_bias = type == "llama" && file.flag("mlp_bias");
  config.qk_norm = type == "qwen3";
  config.windows = read_windows(file, type, config.layers);
  config.rotary = read_rotary(file, config.max_positions);
  ignore_bookkeeping(file);
  file.refuse_the_rest();
  config.json = file.json();
  return config;
}

}  // namespace gputrain::language

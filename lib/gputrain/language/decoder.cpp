#include "gputrain/language/decoder.h"

#include <fmt/format.h>
#include <torch/nn/modules/linear.h>

#include "gputrain/core/text.h"
#include "gputrain/device/streams.h"
#include "gputrain/language/attention.h"
#include "gputrain/language/head_loss.h"
#include "gputrain/language/projection.h"
#include "gputrain/language/rms_norm.h"
#include "gputrain/language/rotary.h"
#include "gputrain/models/recompute.h"
#include "gputrain/models/with_parameters.h"
#include "gputrain/train/autocast.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::nn::Module;

/// Registers parameters under dotted names, and makes the modules on the way.
class ParameterMaker {
 public:
  ParameterMaker(Module& root, std::string prefix, const DecoderOptions& options)
      : root_(root), prefix_(std::move(prefix)), options_(options) {}

  Tensor weight(const std::string& name, at::IntArrayRef shape) const {
    return holder(name, shape, false, options_.lora.rank == 0)->weight;
  }

  Projection linear(const std::string& name, std::int64_t in, std::int64_t out, bool has_bias) const {
    const LoraOptions& lora = options_.lora;
    const torch::nn::Linear base = holder(name, {out, in}, has_bias, lora.rank == 0);
    if (lora.rank == 0 || (lora.adapts && !lora.adapts(prefix_ + name))) return {base->weight, base->bias};
    return {base->weight, base->bias, holder(name + ".lora_A", {lora.rank, in}, false, true)->weight,
            holder(name + ".lora_B", {out, lora.rank}, false, true)->weight};
  }

  template <typename Child>
  std::shared_ptr<Child> add(const std::string& name, std::shared_ptr<Child> child) const {
    const std::vector<std::string> path = core::split(name, '.');
    Module* parent = &root_;
    for (const std::string& step : std::span(path).first(path.size() - 1)) {
      const auto children = parent->named_children();
      parent =
          (children.contains(step) ? children[step] : parent->register_module(step, std::make_shared<Module>())).get();
    }
    return parent->register_module(path.back(), std::move(child));
  }

 private:
  // Every weight is held by a Linear, because for those the Trainer keeps 16-bit copies beside float32 masters. It is
  // made tiny, since its constructor would fill it with random numbers.
  torch::nn::Linear holder(const std::string& name, at::IntArrayRef shape, bool has_bias, bool may_train) const {
    const bool is_trained = may_train && options_.is_trained;
    const torch::nn::Linear layer(torch::nn::LinearOptions(1, 1).bias(has_bias));
    const torch::Dtype kind = is_trained ? torch::kFloat32 : options_.dtype;
    const auto unset = [&](at::IntArrayRef sizes) {
      return options_.shapes_only ? torch::empty({}, kind).expand(sizes) : torch::empty(sizes, kind);
    };
    layer->weight.set_requires_grad(is_trained).set_data(unset(shape));
    if (has_bias) layer->bias.set_requires_grad(is_trained).set_data(unset({shape[0]}));
    return add(name, layer.ptr());
  }

  Module& root_;
  std::string prefix_;
  const DecoderOptions& options_;
};

}  // namespace

class Decoder::Block : public Module {
 public:
  Block(const std::string& name, const DecoderConfig& config, const DecoderOptions& options)
      : head_size_(config.head_size), eps_(config.norm_eps), lora_scale_(options.lora.scale) {
    const ParameterMaker make(*this, name + ".", options);
    const std::int64_t queries = config.heads * config.head_size, keys = config.kv_heads * config.head_size;
    attention_norm_ = make.weight("input_layernorm", {config.hidden});
    qkv_ = {make.linear("self_attn.q_proj", config.hidden, queries, config.qkv_bias),
            make.linear("self_attn.k_proj", config.hidden, keys, config.qkv_bias),
            make.linear("self_attn.v_proj", config.hidden, keys, config.qkv_bias)};
    if (config.qk_norm) {
      query_norm_ = make.weight("self_attn.q_norm", {config.head_size});
      key_norm_ = make.weight("self_attn.k_norm", {config.head_size});
    }
    output_ = make.linear("self_attn.o_proj", queries, config.hidden, config.output_bias);
    mlp_norm_ = make.weight("post_attention_layernorm", {config.hidden});
    gate_and_up_ = {make.linear("mlp.gate_proj", config.hidden, config.intermediate, config.mlp_bias),
                    make.linear("mlp.up_proj", config.hidden, config.intermediate, config.mlp_bias)};
    down_ = make.linear("mlp.down_proj", config.intermediate, config.hidden, config.mlp_bias);
    own_parameters_ = parameters();
  }

  /// As `parameters()`, which walks the modules at each call.
  const std::vector<Tensor>& own_parameters() const { return own_parameters_; }

  /// With `wanted`, it gives only those tokens' rows.
  Tensor forward(Tensor hidden, const Rotation& rotation, const Attention& attention, const Tensor& wanted) const {
    Tensor attended = attend(hidden, rotation, attention);
    if (wanted.defined()) {
      hidden = hidden.index_select(0, wanted);
      attended = attended.index_select(0, wanted);
    }
    hidden = hidden + project(attended, output_, lora_scale_);
    const auto inner = project_normalized(hidden, mlp_norm_, eps_, gate_and_up_, lora_scale_);
    return hidden + project_gated(inner[0], inner[1], down_, lora_scale_);
  }

 private:
  Tensor attend(const Tensor& hidden, const Rotation& rotation, const Attention& attention) const {
    const auto qkv = project_normalized(hidden, attention_norm_, eps_, qkv_, lora_scale_);
    const auto heads = [&](const Tensor& flat, const Tensor& norm) {
      const Tensor split = flat.unflatten(1, {-1, head_size_});
      return norm.defined() ? language::rms_norm(split, norm, eps_) : split;
    };
    const Tensor queries = rotation(heads(qkv[0], query_norm_)), keys = rotation(heads(qkv[1], key_norm_));
    return attention(queries, keys, heads(qkv[2], {}));
  }

  std::int64_t head_size_;
  double eps_;
  double lora_scale_;
  Tensor attention_norm_, query_norm_, key_norm_, mlp_norm_;
  std::vector<Projection> qkv_, gate_and_up_;
  Projection output_, down_;
  std::vector<Tensor> own_parameters_;
};

Decoder::Decoder(DecoderConfig config, DecoderOptions options)
    : config_(std::move(config)), options_(std::move(options)) {
  const ParameterMaker make(*this, "", options_);
  embedding_ = make.weight("model.embed_tokens", {config_.vocabulary, config_.hidden});
  for (std::int64_t layer = 0; layer < config_.layers; ++layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    blocks_.push_back(make.add(name, std::make_shared<Block>(name, config_, options_)));
  }
  norm_ = make.weight("model.norm", {config_.hidden});
  head_ = config_.tied_embeddings ? embedding_ : make.weight("lm_head", {config_.vocabulary, config_.hidden});
  frequencies_ = rotary_frequencies(config_.rotary, config_.head_size);
}

// Gives the rows of `batch.predicting`, or all if that is undefined.
Tensor Decoder::run_blocks(const TokenBatch& batch) {
  const torch::Device device = batch.ids.device();
  if (frequencies_.device() != device)
    frequencies_ = device::pinned_copy(frequencies_).to(device, /*non_blocking=*/true);
  const Rotation rotation(frequencies_, config_.rotary.attention_factor, batch.positions, options_.dtype);
  const bool flash = has_flash_attention(device, options_.capability, options_.dtype, config_.head_size);
  std::map<std::int64_t, std::shared_ptr<const Attention>> by_window;
  Tensor hidden = with_parameters(
      {embedding_}, [&] { return at::embedding(embedding_, batch.ids, config_.pad_token).to(options_.dtype); });
  for (std::size_t layer = 0; layer < blocks_.size(); ++layer) {
    Block& block = *blocks_[layer];
    auto& attention = by_window[config_.windows[layer]];
    if (!attention) attention = std::make_shared<Attention>(batch, config_.windows[layer], options_.dtype, flash);
    const auto forward = [&block, rotation, attention,
                          wanted = layer + 1 == blocks_.size() ? batch.predicting : Tensor()](const Tensor& input) {
      return block.forward(input, rotation, *attention, wanted);
    };
    hidden = with_parameters(block.own_parameters(),
                             [&] { return options_.recompute ? recompute(block, forward, hidden) : forward(hidden); });
  }
  return hidden;
}

Tensor Decoder::loss(const TokenBatch& batch) {
  // The types are chosen here, and the backward passes must see the same.
  const Autocast off(batch.ids.device(), torch::kFloat32);
  const Tensor hidden = run_blocks(batch);
  return with_parameters({norm_, head_}, [&] {
    return head_loss(language::rms_norm(hidden, norm_, config_.norm_eps), head_, batch.targets);
  });
}

Tensor Decoder::logits(const TokenBatch& batch) {
  const Autocast off(batch.ids.device(), torch::kFloat32);
  const torch::NoGradGuard no_grad;
  TokenBatch whole = batch;
  whole.predicting = Tensor();
  const Tensor hidden = run_blocks(whole);
  return with_parameters({norm_, head_}, [&] {
    return language::rms_norm(hidden, norm_, config_.norm_eps).mm(head_.to(options_.dtype).t());
  });
}

}  // namespace gputrain::language

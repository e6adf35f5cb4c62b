#include "gputrain/language/attention.h"

namespace gputrain::language {

namespace {

using torch::Tensor;

// A launch for each short example would cost more than the masked work that a shared one adds.
constexpr std::int64_t kMostTokensUnderOneMask = 1024;

// A token sees as far back as its position and the window allow.
Tensor attention_mask(const Tensor& positions, std::int64_t window, torch::Dtype dtype) {
  constexpr std::int64_t kRowAlignment = 16;  // or CUDA's kernel would make a padded copy in every layer
  const std::int64_t length = positions.numel();
  const Tensor index = torch::arange((length + kRowAlignment - 1) / kRowAlignment * kRowAlignment, positions.options());
  const Tensor distance = index.narrow(0, 0, length).unsqueeze(1) - index;
  const Tensor reach = (window > 0 ? positions.clamp_max(window - 1) : positions).unsqueeze(1);
  return torch::zeros_like(distance, dtype)
      .masked_fill_((distance < 0).logical_or_(distance > reach), -INFINITY)
      .narrow(1, 0, length);
}

}  // namespace

bool has_flash_attention(torch::Device device, int capability, torch::Dtype dtype, std::int64_t head_size) {
  // Some cards have no backward kernel for larger heads.
  return device.is_cuda() && capability >= 80 && dtype != torch::kFloat32 && head_size % 8 == 0 && head_size <= 192;
}

Attention::Attention(const TokenBatch& batch, std::int64_t window, torch::Dtype dtype, bool flash)
    : offsets_(batch.offsets), longest_(std::ranges::max(batch.lengths)), window_(window < longest_ ? window : 0) {
  if (batch.positions.is_cpu()) tiles_.emplace(batch.lengths, window_);
  if (flash || tiles_) return;
  std::int64_t begin = 0;
  for (std::size_t next = 0; next < batch.lengths.size();) {
    const std::size_t first = next;
    std::int64_t length = batch.lengths[next++];
    while (next < batch.lengths.size() && length + batch.lengths[next] <= kMostTokensUnderOneMask)
      length += batch.lengths[next++];
    if (next > first + 1 || (window_ > 0 && length > window_)) {
      spans_.push_back({1, length, attention_mask(batch.positions.narrow(0, begin, length), window_, dtype)});
    } else if (!spans_.empty() && spans_.back().length == length && !spans_.back().mask.defined()) {
      ++spans_.back().count;
    } else {
      spans_.push_back({1, length, {}});
    }
    begin += length;
  }
}

Tensor Attention::operator()(const Tensor& queries, const Tensor& keys, const Tensor& values) const {
  if (tiles_) return (*tiles_)(queries, keys, values).flatten(1);
  if (spans_.empty()) {
    const std::int64_t bound = std::max<std::int64_t>(longest_, 2);  // 1 would choose the path for generation
    const auto before = window_ > 0 ? std::optional(window_ - 1) : std::nullopt;
    const auto after = window_ > 0 ? std::optional<std::int64_t>(0) : std::nullopt;
    return std::get<0>(at::_flash_attention_forward(queries, keys, values, offsets_, offsets_, bound, bound,
                                                    /*dropout_p=*/0.0, /*is_causal=*/true, /*return_debug_mask=*/false,
                                                    /*scale=*/std::optional<double>(), before, after))
        .flatten(1);
  }
  std::vector<std::int64_t> sizes;
  sizes.reserve(spans_.size());
  for (const Span& span : spans_) sizes.push_back(span.count * span.length);
  const auto pieces_of = [&](Tensor heads) {
    // The kernel that takes a mask wants as many heads of keys as of queries.
    const std::int64_t group = queries.size(1) / heads.size(1);
    if (group > 1) heads = heads.unsqueeze(2).expand({-1, -1, group, -1}).flatten(1, 2);
    return sizes.size() == 1 ? std::vector{heads} : heads.split_with_sizes(sizes);
  };
  const auto q = pieces_of(queries), k = pieces_of(keys), v = pieces_of(values);
  std::vector<Tensor> outputs;
  for (std::size_t index = 0; index < spans_.size(); ++index) {
    const Span& span = spans_[index];
    const auto by_head = [&](const Tensor& piece) {
      return piece.unflatten(0, {span.count, span.length}).transpose(1, 2);
    };
    const bool is_masked = span.mask.defined();
    const Tensor output = at::scaled_dot_product_attention(by_head(q[index]), by_head(k[index]), by_head(v[index]),
                                                           is_masked ? std::optional(span.mask) : std::nullopt,
                                                           /*dropout_p=*/0.0, /*is_causal=*/!is_masked);
    outputs.push_back(output.transpose(1, 2).reshape({sizes[index], -1}));
  }
  return outputs.size() == 1 ? outputs[0] : torch::cat(outputs);
}

}  // namespace gputrain::language

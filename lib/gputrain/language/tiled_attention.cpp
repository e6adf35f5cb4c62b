#include "gputrain/language/tiled_attention.h"

#include <torch/csrc/autograd/custom_function.h>

#include "gputrain/kernels/saved_value.h"
#include "gputrain/language/first_order.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Tile = TiledAttention::Tile;

constexpr std::int64_t kQueriesOfTile = 64;

// As 1 x heads x tokens x head size. Most processors are faster here in float32 than in 16 bits.
Tensor widened(const Tensor& heads) { return heads.to(torch::kFloat32).unsqueeze(0).transpose(1, 2); }
Tensor queries_of(const Tile& tile, const Tensor& all) { return all.slice(2, tile.first_query, tile.end); }
Tensor keys_of(const Tile& tile, const Tensor& all) { return all.slice(2, tile.first_key, tile.end); }

struct AttendInTiles : torch::autograd::Function<AttendInTiles> {
  static Tensor forward(AutogradContext* context, const Tensor& queries, const Tensor& keys, const Tensor& values,
                        const std::vector<Tile>& tiles) {
    const Tensor q = widened(queries), k = widened(keys), v = widened(values);
    const Tensor output = torch::empty(queries.sizes(), queries.options());
    const Tensor by_head = output.unsqueeze(0).transpose(1, 2);
    const Tensor log_sums = torch::empty({1, queries.size(0), queries.size(1)}, torch::kFloat32).transpose(1, 2);
    for (const Tile& tile : tiles) {
      const auto [attended, log_sum] = at::_scaled_dot_product_flash_attention_for_cpu(
          queries_of(tile, q), keys_of(tile, k), keys_of(tile, v), /*dropout_p=*/0.0, !tile.mask, tile.mask);
      queries_of(tile, by_head).copy_(attended);
      queries_of(tile, log_sums).copy_(log_sum);
    }
    context->save_for_backward({queries, keys, values, output, log_sums});
    kernels::save_value(context, tiles);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    require_first_order();
    const variable_list saved = context->get_saved_variables();
    const Tensor q = widened(saved[0]), k = widened(saved[1]), v = widened(saved[2]), output = widened(saved[3]);
    const Tensor gradient = widened(gradients[0]);
    const Tensor to_q = torch::empty_like(q), to_k = torch::zeros_like(k), to_v = torch::zeros_like(v);
    for (const Tile& tile : kernels::saved_value<std::vector<Tile>>(context)) {
      const auto [of_q, of_k, of_v] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          queries_of(tile, gradient), queries_of(tile, q), keys_of(tile, k), keys_of(tile, v), queries_of(tile, output),
          queries_of(tile, saved[4]), /*dropout_p=*/0.0, !tile.mask, tile.mask);
      queries_of(tile, to_q).copy_(of_q);
      keys_of(tile, to_k).add_(of_k);
      keys_of(tile, to_v).add_(of_v);
    }
    const auto by_token = [&](const Tensor& wide) { return wide[0].transpose(0, 1).to(saved[0].scalar_type()); };
    return {by_token(to_q), by_token(to_k), by_token(to_v), {}};
  }
};

}  // namespace

TiledAttention::TiledAttention(const std::vector<std::int64_t>& lengths, std::int64_t window) {
  // The most keys that come before a tile's first query. Every mask is a part of the one for such a tile.
  const std::int64_t reach = (window > 0 ? window : std::ranges::max(lengths)) - 1;
  const Tensor distance =
      torch::arange(reach, reach + kQueriesOfTile).unsqueeze(1) - torch::arange(reach + kQueriesOfTile);
  const Tensor widest =
      torch::zeros(distance.sizes()).masked_fill_((distance < 0).logical_or_(distance > reach), -INFINITY);
  std::int64_t begin = 0;
  for (const std::int64_t length : lengths) {
    for (std::int64_t first = 0; first < length; first += kQueriesOfTile) {
      const std::int64_t count = std::min(kQueriesOfTile, length - first), before = std::min(first, reach);
      Tile& tile = tiles_.emplace_back(Tile{begin + first - before, begin + first, begin + first + count});
      if (before > 0 || count > reach + 1)
        tile.mask = widest.narrow(0, 0, count).narrow(1, reach - before, before + count);
    }
    begin += length;
  }
}

Tensor TiledAttention::operator()(const Tensor& queries, const Tensor& keys, const Tensor& values) const {
  return AttendInTiles::apply(queries, keys, values, tiles_);
}

}  // namespace gputrain::language

#pragma once

#include "gputrain/data/dataset.h"

namespace gputrain::language {

/// What stands at a place of a packed row.
enum class TokenRole : std::uint8_t { padding, first, context, trained };

/// The examples of some rows, one after the other. An example ends before its last trained token, since nothing is
/// predicted from there on.
struct TokenBatch {
  /// For each token.
  torch::Tensor ids;
  torch::Tensor positions;
  /// The tokens from which a trained one is predicted, and that one.
  torch::Tensor predicting;
  torch::Tensor targets;
  /// Where each example begins and the last one ends, in int32.
  torch::Tensor offsets;
  std::vector<std::int64_t> lengths;
  /// All of the rows that is not padding.
  std::int64_t tokens = 0;
};

/// `rows` are the int32 tokens and their roles, on the host. The host does not wait for the upload.
TokenBatch flatten_rows(const Batch& rows, torch::Device device);

}  // namespace gputrain::language

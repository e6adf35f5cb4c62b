#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <torch/types.h>
#include <vector>

namespace gputrain {

/// Any number of tensors: images and labels, or tokens and a mask. Each has one row a sample, unless the dataset is
/// ragged.
using Batch = std::vector<torch::Tensor>;

struct Sample {
  std::int64_t index = 0;
  /// For this sample's augmentation. It depends on the run's seed and the sample's place in the run,
  /// never on which rank or thread loads it.
  std::uint64_t seed = 0;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::int64_t size() const = 0;

  /// Returns CPU tensors. Several threads call it at once, and never with no samples. Draw random
  /// numbers from each sample's seed alone, or a resumed run will differ.
  virtual Batch load(std::span<const Sample> samples) const = 0;

  /// Identifies the content, so that a resume notices other data but not a move. The default covers
  /// the size and up to 256 evenly spaced samples.
  virtual std::string fingerprint() const;

  /// True if the tensors of a batch may have any shapes, as packed tokens and graphs do. The Trainer then never cuts a
  /// batch, and calls `load` once for each micro-batch.
  virtual bool is_ragged() const { return false; }
};

/// Tensors in memory, with one row a sample.
class TensorDataset : public Dataset {
 public:
  explicit TensorDataset(Batch tensors);

  std::int64_t size() const override { return tensors_[0].size(0); }
  Batch load(std::span<const Sample> samples) const override;
  /// Covers every byte.
  std::string fingerprint() const override;

 private:
  Batch tensors_;
};

}  // namespace gputrain

#pragma once

#include <memory>

#include "gputrain/data/compact_dataset.h"
#include "gputrain/datasets/token_file.h"

// Which examples are held out and which share a row depends on the data alone: not on the seed, or on the ranks.
namespace gputrain::language {

/// Indices into a token file, in an order that is as good as random.
struct ExampleSplit {
  std::vector<std::size_t> training;
  std::vector<std::size_t> held_out;
};

/// Holds out `share` of the examples, rounded up, but never all. Equal examples stay on one side, and a smaller share
/// holds out a part of what a larger one does.
ExampleSplit split_examples(const datasets::TokenFile& file, double share);

/// Puts each item in turn into the fullest row that has room for it. Returns the items of each row.
std::vector<std::vector<std::size_t>> pack(const std::vector<std::int64_t>& lengths, std::int64_t row_length);

/// A sample is a row of whole examples, as `flatten_rows` takes it.
class PackedRows : public data::HostDataset {
 public:
  PackedRows(std::shared_ptr<const datasets::TokenFile> file, const std::vector<std::size_t>& examples,
             std::int64_t row_length);

  std::int64_t size() const override { return std::ssize(rows_); }
  Batch load(std::span<const Sample> samples) const override;
  std::string fingerprint() const override;

  /// "950 examples in 80 rows of 512 tokens, 97% full".
  std::string describe() const;

 private:
  std::shared_ptr<const datasets::TokenFile> file_;
  std::int64_t row_length_;
  std::size_t examples_;
  std::int64_t tokens_ = 0;
  std::vector<std::vector<std::size_t>> rows_;
};

}  // namespace gputrain::language

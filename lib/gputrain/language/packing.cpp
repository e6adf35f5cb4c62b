#include "gputrain/language/packing.h"

#include <cmath>
#include <fmt/format.h>
#include <map>

#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/language/token_batch.h"

namespace gputrain::language {

namespace {

template <typename Value>
std::string_view bytes_of(std::span<const Value> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

ExampleSplit split_examples(const datasets::TokenFile& file, double share) {
  std::vector<std::pair<std::uint64_t, std::size_t>> by_content(file.size());
  for (std::size_t index = 0; index < file.size(); ++index)
    by_content[index] = {std::stoull(formats::checksum_of(bytes_of(file[index].tokens)).substr(16), nullptr, 16),
                         index};
  std::ranges::sort(by_content);
  const auto wanted = static_cast<std::size_t>(std::ceil(share * static_cast<double>(file.size())));
  ExampleSplit split;
  for (const auto& [content, index] : by_content) {
    const bool is_held = wanted > 0 && content <= by_content[wanted - 1].first && content < by_content.back().first;
    (is_held ? split.held_out : split.training).push_back(index);
  }
  // Or the copies of an example would share a row.
  core::Random random(core::derive_seed(0, core::Stream::split, {}));
  for (auto left = std::ssize(split.training); left > 1; --left)
    std::swap(split.training[left - 1], split.training[random.below(left)]);
  return split;
}

std::vector<std::vector<std::size_t>> pack(const std::vector<std::int64_t>& lengths, std::int64_t row_length) {
  std::vector<std::vector<std::size_t>> rows;
  std::multimap<std::int64_t, std::size_t> by_room;
  for (std::size_t item = 0; item < lengths.size(); ++item) {
    auto found = by_room.lower_bound(lengths[item]);
    if (found == by_room.end()) {
      found = by_room.emplace(row_length, rows.size());
      rows.emplace_back();
    }
    auto row = by_room.extract(found);
    rows[row.mapped()].push_back(item);
    row.key() -= lengths[item];
    by_room.insert(std::move(row));
  }
  return rows;
}

PackedRows::PackedRows(std::shared_ptr<const datasets::TokenFile> file, const std::vector<std::size_t>& examples,
                       std::int64_t row_length)
    : file_(std::move(file)), row_length_(row_length), examples_(examples.size()) {
  std::vector<std::int64_t> lengths;
  lengths.reserve(examples.size());
  for (const std::size_t index : examples) tokens_ += lengths.emplace_back(std::ssize((*file_)[index].tokens));
  rows_ = pack(lengths, row_length);
  for (auto& row : rows_) {
    for (std::size_t& item : row) item = examples[item];
  }
}

Batch PackedRows::load(std::span<const Sample> samples) const {
  Batch batch = {torch::zeros({std::ssize(samples), row_length_}, torch::kInt32),
                 torch::zeros({std::ssize(samples), row_length_}, torch::kUInt8)};
  for (std::int64_t row = 0; row < std::ssize(samples); ++row) {
    auto* tokens = batch[0].data_ptr<std::int32_t>() + row * row_length_;
    auto* roles = batch[1].data_ptr<std::uint8_t>() + row * row_length_;
    for (const std::size_t index : rows_.at(samples[row].index)) {
      const datasets::TokenExample& example = (*file_)[index];
      tokens = std::ranges::copy(example.tokens, tokens).out;
      *roles++ = static_cast<std::uint8_t>(TokenRole::first);
      for (const std::uint8_t is_trained : example.trained.subspan(1))
        *roles++ = static_cast<std::uint8_t>(is_trained != 0 ? TokenRole::trained : TokenRole::context);
    }
  }
  return batch;
}

std::string PackedRows::fingerprint() const {
  formats::Checksum checksum;
  checksum.add(fmt::format("{} {}", file_->fingerprint(), tokens_));
  for (const auto& row : rows_) {
    checksum.add(bytes_of(std::span(row)));
    checksum.add("|");
  }
  return checksum.hex().substr(0, 12);
}

std::string PackedRows::describe() const {
  return fmt::format("{} in {} of {} tokens, {}% full", core::counted(static_cast<std::int64_t>(examples_), "example"),
                     core::counted(size(), "row"), row_length_, 100 * tokens_ / (size() * row_length_));
}

}  // namespace gputrain::language

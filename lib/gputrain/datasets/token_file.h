#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gputrain/core/mapped_file.h"

namespace gputrain::datasets {

/// At least two tokens, of which at least one is trained on. Both spans point into the file.
struct TokenExample {
  std::span<const std::int32_t> tokens;
  /// Not 0 where the token is to be predicted from those before it. The first entry means nothing.
  std::span<const std::uint8_t> trained;
};

/// Tokenized records, mapped from a safetensors file; docs/language-data.md has the format. The file holds whole
/// records, and they are fitted to `max_length` here. One that is trained on throughout is split into pieces that
/// overlap by a token. Any other is cut, and dropped if nothing to train on is left.
class TokenFile {
 public:
  struct Counts {
    std::int64_t records = 0;
    std::int64_t split = 0;
    std::int64_t cut = 0;
    std::int64_t dropped = 0;
    /// Of the examples.
    std::int64_t tokens = 0;
    std::int64_t trained_tokens = 0;
  };

  /// Throws an InputError if the file is damaged or of a later version.
  TokenFile(const Path& path, std::int64_t max_length);

  std::size_t size() const { return examples_.size(); }
  const TokenExample& operator[](std::size_t index) const { return examples_[index]; }

  const Path& path() const { return path_; }
  const Counts& counts() const { return counts_; }
  /// No token is negative or above this one.
  std::int32_t highest_token() const { return highest_token_; }
  /// A checksum of the records. It does not depend on `max_length`, or on the name of the data.
  const std::string& fingerprint() const { return fingerprint_; }
  /// Lines for the log, each with its newline: the counts, and if asked one record with its trained spans marked.
  std::string describe(const std::string& name, bool with_example = true) const;

 private:
  void add_record(TokenExample record);

  Path path_;
  std::size_t max_length_;
  core::MappedFile file_;
  std::vector<TokenExample> examples_;
  Counts counts_;
  std::int32_t highest_token_ = 0;
  std::string fingerprint_;
  std::string shown_example_;
  std::string notes_;
};

/// Whether `path` starts as a token file does, and not as text.
bool is_token_file(const Path& path);

}  // namespace gputrain::datasets

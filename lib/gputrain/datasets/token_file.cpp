#include "gputrain/datasets/token_file.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/formats/safetensors.h"

namespace gputrain::datasets {

namespace {

InputError damaged_tokens(const Path& path, const std::string& reason) {
  return {fmt::format("{} is not a whole token file: {}", path.string(), reason), "copy or write it again"};
}

template <typename Element>
std::span<const Element> token_column(const formats::Safetensors& content, const std::string& name,
                                      const std::string& dtype, const Path& path, formats::Checksum& checksum) {
  const auto found = std::ranges::find(content.tensors, name, &formats::TensorRecord::name);
  if (found == content.tensors.end() || found->dtype != dtype || found->shape.size() != 1 ||
      reinterpret_cast<std::uintptr_t>(found->bytes.data()) % alignof(Element) != 0) {
    throw damaged_tokens(path, fmt::format("it has no aligned vector '{}' of type {}", name, dtype));
  }
  checksum.add(found->bytes);
  return {reinterpret_cast<const Element*>(found->bytes.data()), found->bytes.size() / sizeof(Element)};
}

std::int64_t count_trained(std::span<const std::uint8_t> trained) {
  return trained.empty() ? 0 : std::ranges::count_if(trained.subspan(1), [](std::uint8_t flag) { return flag != 0; });
}

}  // namespace

TokenFile::TokenFile(const Path& path, std::int64_t max_length)
    : path_(path), max_length_(static_cast<std::size_t>(max_length)), file_(path) {
  if (max_length < 2) throw InputError("an example needs at least 2 tokens", "raise --seq-len");
  formats::Safetensors content = formats::parse_safetensors(file_.bytes(), path);
  if (content.metadata["format"] != "gputrain-tokens") {
    throw InputError(path.string() + " holds tensors, but is no token file", "give JSON Lines or plain text as data");
  }
  if (content.metadata["version"] != "1") {
    throw InputError(fmt::format("{} is a token file of version {:.20}", path.string(), content.metadata["version"]),
                     "use a later gputrain");
  }
  shown_example_ = content.metadata["example"];
  notes_ = content.metadata["notes"];

  formats::Checksum checksum;
  const auto offsets = token_column<std::int64_t>(content, "offsets", "I64", path, checksum);
  const auto tokens = token_column<std::int32_t>(content, "tokens", "I32", path, checksum);
  const auto trained = token_column<std::uint8_t>(content, "trained", "U8", path, checksum);
  fingerprint_ = checksum.hex();
  if (trained.size() != tokens.size() || offsets.empty() || offsets.front() != 0 ||
      offsets.back() != std::ssize(tokens) || !std::ranges::is_sorted(offsets)) {
    throw damaged_tokens(path, "its offsets do not fit its tokens");
  }
  std::uint32_t highest = 0;
  for (const std::int32_t token : tokens) highest = std::max(highest, static_cast<std::uint32_t>(token));
  highest_token_ = static_cast<std::int32_t>(highest);
  if (highest_token_ < 0) throw damaged_tokens(path, "a token is negative");

  for (std::size_t record = 1; record < offsets.size(); ++record) {
    const auto first = static_cast<std::size_t>(offsets[record - 1]);
    const std::size_t length = static_cast<std::size_t>(offsets[record]) - first;
    add_record({tokens.subspan(first, length), trained.subspan(first, length)});
  }
}

void TokenFile::add_record(TokenExample record) {
  const std::size_t length = record.tokens.size();
  const auto add_from = [&](std::size_t first) {
    const std::size_t kept = std::min(max_length_, length - first);
    const TokenExample example{record.tokens.subspan(first, kept), record.trained.subspan(first, kept)};
    const std::int64_t trained = count_trained(example.trained);
    if (trained == 0) return false;
    examples_.push_back(example);
    counts_.tokens += std::ssize(example.tokens);
    counts_.trained_tokens += trained;
    return true;
  };
  ++counts_.records;
  if (!add_from(0)) {
    ++counts_.dropped;
  } else if (length > max_length_ && count_trained(record.trained) == std::ssize(record.tokens) - 1) {
    ++counts_.split;
    for (std::size_t first = max_length_ - 1; first + 1 < length; first += max_length_ - 1) add_from(first);
  } else if (length > max_length_) {
    ++counts_.cut;
  }
}

std::string TokenFile::describe(const std::string& name, bool with_example) const {
  std::string text =
      fmt::format("{}: {} with {}, of which {} are trained on\n", name, core::counted(std::ssize(examples_), "example"),
                  core::counted(counts_.tokens, "token"), counts_.trained_tokens);
  text +=
      fmt::format("  of {}, {} cut to {} tokens, {} split into pieces, {} dropped with nothing to train on\n",
                  core::counted(counts_.records, "record"), counts_.cut, max_length_, counts_.split, counts_.dropped);
  for (const std::string& note : core::split(notes_, '\n')) text += "  " + note + "\n";
  if (with_example && !shown_example_.empty()) text += "  " + shown_example_ + "\n";
  return text;
}

bool is_token_file(const Path& path) {
  // The length of the header comes first, and its upper bytes are zero.
  const std::string start = core::read_part(path, 0, 9);
  return start.size() == 9 && start.ends_with(std::string_view("\0\0\0\0{", 5));
}

}  // namespace gputrain::datasets

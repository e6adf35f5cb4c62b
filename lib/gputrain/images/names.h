#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gputrain::images {

/// Equal for names that look the same: it composes accents, drops invisible characters, and makes spaces, hyphens and
/// apostrophes plain.
std::string name_key(std::string_view name);

/// 7 for "7", "007", "7.0" and "7,0".
std::optional<std::int64_t> whole_number(std::string_view text);

/// For each name, its index in `known`, or -1. A name that is a number also matches another spelling of that number.
std::vector<std::int64_t> match_names(const std::vector<std::string>& names, const std::vector<std::string>& known);

/// The runs of letters, in lower case: "seg" and "train" for "seg_train2" and for "SegTrain".
std::vector<std::string> words_in(std::string_view name);
bool is_among(std::string_view word, std::initializer_list<std::string_view> words);
/// Whether a word of `name` starts with one of these.
bool mentions(std::string_view name, std::initializer_list<std::string_view> beginnings);

enum class Role { none, train, val, test };

/// What a name says about a split.
struct SplitName {
  Role role = Role::none;
  /// The words that are neither the split's nor as empty as "set" and "images": "cars" for "cars_train".
  std::string subject;

  /// It can hardly be anything but a split, unlike "bullet_train".
  bool is_plain() const { return role != Role::none && subject.empty(); }
};

SplitName split_name(std::string_view name);

/// A name such as "images" or "fold_2", which says how files are stored and not what they show.
bool is_container_name(std::string_view name);
/// A name such as "masks" or "annotations".
bool is_annotation_name(std::string_view name);

/// "b.jpg" and "a/" for "a/b.jpg".
std::string_view base_name(std::string_view path);
std::string_view folder_name(std::string_view path);
/// Without the extension, if that is an image's.
std::string_view image_stem(std::string_view path);

/// Fit for one line of a message.
std::string shown(std::string_view name);
/// "a, b, c and 4 more".
std::string listed(const std::vector<std::string>& names, std::size_t most = 4);

}  // namespace gputrain::images

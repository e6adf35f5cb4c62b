#include "gputrain/images/names.h"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>
#include <memory>
#include <unordered_map>
#include <utf8proc.h>

#include "gputrain/core/text.h"
#include "gputrain/datasets/image_list.h"

namespace gputrain::images {

namespace {

/// Makes spaces, curly apostrophes, dashes, the minus sign and full-width letters ASCII.
utf8proc_int32_t plain_character(utf8proc_int32_t character, void* /*unused*/) {
  if (utf8proc_category(character) == UTF8PROC_CATEGORY_ZS) return ' ';
  if (character >= 0xff01 && character <= 0xff5e) return character - 0xff01 + '!';
  if (character == 0x2018 || character == 0x2019) return '\'';
  return (character >= 0x2010 && character <= 0x2013) || character == 0x2212 ? '-' : character;
}

bool is_filler(std::string_view word) {
  return is_among(word, {"set", "sets", "data", "dataset", "image", "images", "img", "imgs", "split", "folder", "dir",
                         "files", "seg", "v", "jpg", "jpeg", "png"});
}

/// Also of words that are written together, such as "trainset".
Role role_of_word(std::string_view word) {
  static constexpr std::pair<std::string_view, Role> kWords[] = {
      {"train", Role::train}, {"training", Role::train}, {"trainval", Role::train}, {"val", Role::val},
      {"valid", Role::val},   {"validation", Role::val}, {"validate", Role::val},   {"dev", Role::val},
      {"eval", Role::val},    {"evaluation", Role::val}, {"test", Role::test},      {"testing", Role::test},
      {"holdout", Role::test}};
  for (const auto& [start, role] : kWords) {
    if (word == start || (word.starts_with(start) && is_filler(word.substr(start.size())))) return role;
  }
  return Role::none;
}

}  // namespace

std::string name_key(std::string_view name) {
  std::string key(name);
  if (std::ranges::any_of(name, [](unsigned char byte) { return byte >= 0x80; })) {
    utf8proc_uint8_t* mapped = nullptr;
    const auto length = utf8proc_map_custom(
        reinterpret_cast<const utf8proc_uint8_t*>(name.data()), std::ssize(name), &mapped,
        static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_IGNORE), plain_character, nullptr);
    const std::unique_ptr<void, void (*)(void*)> owner(mapped, std::free);
    // A file name need not be UTF-8. It is then equal only to itself.
    if (length >= 0) key.assign(reinterpret_cast<const char*>(mapped), length);
  }
  key.erase(std::unique(key.begin(), key.end(), [](char a, char b) { return a == ' ' && b == ' '; }), key.end());
  return std::string(core::trim(key));
}

std::optional<std::int64_t> whole_number(std::string_view text) {
  if (text.empty() || (text[0] != '-' && (text[0] < '0' || text[0] > '9'))) return std::nullopt;
  // numpy.savetxt writes 1.200000000000000000e+01.
  if (text.find("e+") != std::string_view::npos || text.find("E+") != std::string_view::npos) {
    const auto number = core::parse_number(text);
    if (!number || *number != std::floor(*number) || std::abs(*number) > 1e15) return std::nullopt;
    return static_cast<std::int64_t>(*number);
  }
  const std::size_t point = text.find_first_of(".,");
  if (point == std::string_view::npos) return core::parse_integer(text);
  // "1,000" may be a thousand.
  const std::string_view fraction = text.substr(point + 1);
  if (fraction.find_first_not_of('0') == std::string_view::npos && (text[point] == '.' || fraction.size() != 3)) {
    return core::parse_integer(text.substr(0, point));
  }
  return std::nullopt;
}

std::vector<std::int64_t> match_names(const std::vector<std::string>& names, const std::vector<std::string>& known) {
  std::unordered_map<std::string, std::int64_t> by_key;
  std::unordered_map<std::int64_t, std::int64_t> by_number;
  for (std::int64_t index = 0; index < std::ssize(known); ++index) {
    const std::string key = name_key(known[index]);
    by_key.emplace(key, index);
    const auto number = whole_number(key);
    if (number && !by_number.emplace(*number, index).second) by_number[*number] = -1;
  }
  std::vector<std::int64_t> indices;
  for (const std::string& name : names) {
    const std::string key = name_key(name);
    const auto number = whole_number(key);
    indices.push_back(by_key.contains(key)                    ? by_key[key]
                      : number && by_number.contains(*number) ? by_number[*number]
                                                              : -1);
  }
  return indices;
}

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words;
  bool in_word = false;
  bool after_small = false;
  for (const char letter : name_key(name)) {
    const bool is_small = letter >= 'a' && letter <= 'z';
    const bool is_capital = letter >= 'A' && letter <= 'Z';
    const bool is_letter = is_small || is_capital || static_cast<unsigned char>(letter) >= 0x80;
    if (is_letter && (!in_word || (is_capital && after_small))) words.emplace_back();
    if (is_letter) words.back() += is_capital ? static_cast<char>(letter - 'A' + 'a') : letter;
    in_word = is_letter;
    after_small = is_small;
  }
  return words;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool mentions(std::string_view name, std::initializer_list<std::string_view> beginnings) {
  return std::ranges::any_of(words_in(name), [&](const std::string& word) {
    return std::ranges::any_of(beginnings, [&](std::string_view beginning) { return word.starts_with(beginning); });
  });
}

SplitName split_name(std::string_view name) {
  SplitName split;
  for (const std::string& word : words_in(name)) {
    const Role role = role_of_word(word);
    if (role == Role::none) {
      if (!is_filler(word)) split.subject += word + " ";
    } else if (split.role == Role::none) {
      split.role = role;
    } else if (role != split.role && !(split.role == Role::train && role == Role::val)) {
      return {};  // as in "train_test_split"
    }
  }
  return split;
}

bool is_container_name(std::string_view name) {
  const std::vector<std::string> words = words_in(name);
  const bool has_number = name.find_first_of("0123456789") != std::string_view::npos;
  const auto is_images = [](std::string_view word) {
    return is_among(word, {"image", "images", "img", "imgs", "jpegimages", "data", "dataset", "jpg", "jpeg", "png"});
  };
  const auto is_piece = [&](std::string_view word) {
    return has_number && is_among(word, {"part", "fold", "batch", "chunk", "shard", "split", "subset"});
  };
  const auto is_telling = [&](const std::string& word) { return is_images(word) || is_piece(word); };
  return std::ranges::any_of(words, is_piece) ||
         (std::ranges::any_of(words, is_images) && std::ranges::all_of(words, [&](const std::string& word) {
            return is_telling(word) || is_among(word, {"all", "raw", "resized", "original", "x"});
          }));
}

bool is_annotation_name(std::string_view name) {
  const std::vector<std::string> words = words_in(name);
  return mentions(name, {"segmentation", "annotation", "trimap", "truth", "groundtruth"}) ||
         std::ranges::any_of(words, [](const std::string& word) { return is_among(word, {"labels", "gt"}); }) ||
         (!words.empty() && is_among(words.back(), {"mask", "masks", "label"}));
}

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }
std::string_view folder_name(std::string_view path) { return path.substr(0, path.rfind('/') + 1); }

std::string_view image_stem(std::string_view path) {
  return datasets::is_image_name(path) ? path.substr(0, path.rfind('.')) : path;
}

std::string shown(std::string_view name) {
  std::string text = fmt::format("{:.200}", name);
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  return text;
}

std::string listed(const std::vector<std::string>& names, std::size_t most) {
  const std::size_t count = names.size() <= most + 1 ? names.size() : most;
  std::string text;
  for (std::size_t i = 0; i < count; ++i)
    text += (i == 0 ? "" : i + 1 == names.size() ? " and " : ", ") + shown(names[i]);
  return count == names.size() ? text : fmt::format("{} and {} more", text, names.size() - count);
}

}  // namespace gputrain::images

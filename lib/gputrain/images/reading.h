#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gputrain/core/files.h"

namespace gputrain::images {

/// The layout that reads folders by the rules of that release, so that its runs go on with the images that they had.
inline constexpr const char* kFirstReleaseLayout = "0.1.0";

/// What the user has said about the data. The fields that `ImageOptions` has too mean the same there.
struct Reading {
  Path val_data;
  Path labels;
  Path val_labels;
  std::string file_column;
  std::string label_column;
  std::string layout;
  double hold_out = 0;
  std::uint64_t seed = 0;
  bool skip_corrupt = false;
  bool checks_pixels = true;
  /// The images are only to be evaluated, so they need no training split, and one class is enough.
  bool is_test_set = false;
  /// The classes that such images are expected to have.
  std::vector<std::string> known_classes;
  /// The option that sets `labels`, for messages.
  std::string labels_option = "--labels";
};

/// How the data was understood, in words.
struct Notes {
  std::string layout;
  /// Where each split comes from.
  std::string train;
  std::string validation;
  std::vector<std::string> passed_over;
  /// Each has its remedy on a second line.
  std::vector<std::string> warnings;

  void warn(const std::string& text, const std::string& remedy) { warnings.push_back(text + "\n" + remedy); }
};

}  // namespace gputrain::images

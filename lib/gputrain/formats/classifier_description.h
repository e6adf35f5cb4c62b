#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace gputrain::formats {

/// What an image classifier's weights need in order to be used. docs/weights.md describes how it is stored. It holds no
/// time and no path, so that equal runs give equal files.
struct ClassifierDescription {
  static constexpr int kFormatVersion = 1;
  /// The share of the shorter side that is kept after training on random resized crops.
  static constexpr double kTrimmed = 0.875;

  /// How the run chose the images to validate on.
  struct Split {
    std::string kind;  ///< "own", "val-data", "hold-out" or "none"
    /// The fingerprint of the images that it trained on.
    std::string training_data;

    // The others are for "hold-out" alone.
    double share = 0;
    std::uint64_t seed = 0;
    /// The options, such as "label-column", that said how to read the data.
    std::map<std::string, std::string> reading;
    /// Tiny copies of a few held-out images, by which the data is still known when it has changed a little.
    std::vector<std::vector<int>> thumbnails;
  };

  std::string model;
  /// In the order of the outputs.
  std::vector<std::string> classes;
  int channels = 0;
  int height = 0;
  int width = 0;
  /// 1 or kTrimmed.
  double crop = 1;
  std::string normalize;
  Split split;
};

/// The description as entries of a safetensors file's metadata.
std::map<std::string, std::string> to_metadata(const ClassifierDescription& description);

/// Empty if the metadata has none. Throws an InputError about `file` if it is damaged or of a later version.
std::optional<ClassifierDescription> find_description(const std::map<std::string, std::string>& metadata,
                                                      const std::string& file);

}  // namespace gputrain::formats

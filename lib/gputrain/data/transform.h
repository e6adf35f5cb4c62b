#pragma once

#include <array>

#include "gputrain/core/random.h"
#include "gputrain/images/image_source.h"

namespace gputrain::data {

using images::Cutout;
using images::ImageSource;
using images::Raster;
using images::Span;
using images::Window;
using images::Workspace;

enum class Augment { none, flip, crop, resized_crop };

/// Along one axis, where the pixels of a result lie in the stored image. Result pixel i lies at `origin + i * step`,
/// but no further out than `low` and `high`. It is black unless i is from `first` up to `end`.
struct AxisMap {
  double origin, step, low, high, first, end;
};

struct ChannelStatistics {
  std::vector<float> mean, deviation;
};

/// For one channel or three.
ChannelStatistics imagenet_statistics(int channels);

/// Red, green and blue in grey, as ITU-R 601 weighs them.
inline constexpr std::array kLuma = {0.299F, 0.587F, 0.114F};

/// How a stored image becomes a model's input.
struct Transform {
  int channels = 0;
  int height = 0;
  int width = 0;
  Augment augment = Augment::none;
  /// Leaves out the border, as ImageNet's 224 of 256 does: random resized crops show objects that much larger.
  bool trim = false;
  bool imagenet = false;

  /// Writes height x width x channels floats. The order of the draws is part of stored runs.
  void apply(const ImageSource& source, std::int64_t index, core::Random random, Workspace& workspace,
             float* result) const;

  /// The same up to the flip, rounded to bytes. `channels` must be 3, or the image's own.
  void apply(const ImageSource& source, std::int64_t index, core::Random random, Workspace& workspace,
             std::uint8_t* result) const;

  /// Makes the same draws, but leaves the work to the caller. The image must be no larger than the result.
  struct Plan {
    Raster raster;
    AxisMap rows, columns;
  };
  Plan plan(const ImageSource& source, std::int64_t index, core::Random random, Workspace& workspace) const;
};

}  // namespace gputrain::data

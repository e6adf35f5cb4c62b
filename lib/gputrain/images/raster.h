#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace gputrain::images {

/// Someone else's pixels, row by row, with the channels of a pixel together.
struct Raster {
  const void* pixels = nullptr;
  int width = 0;
  int height = 0;
  int channels = 0;
  /// Floats from 0 to 1, in place of bytes from 0 to 255.
  bool floats = false;
};

/// Along one axis, which part of an image becomes the result.
struct Span {
  /// Result pixel i covers `step` source pixels from `begin + i * step` on.
  double begin = 0;
  double step = 1;
  int count = 0;
  /// The filter reads nothing outside these source pixels.
  int low = 0;
  int high = 0;

  double radius() const { return std::max(step, 1.0); }
  double centre(int i) const { return begin + (i + 0.5) * step; }
  /// The source pixels that result pixel i is made from: the first, and one past the last.
  std::pair<int, int> reach(int i) const {
    const int first = std::clamp(static_cast<int>(std::lround(centre(i) - radius())), low, high - 1);
    return {first, std::clamp(static_cast<int>(std::lround(centre(i) + radius())), first + 1, high)};
  }
};

struct Window {
  Span x;
  Span y;
};

/// Picks the window once the image's size is known, so that a decoder can leave out the rest.
using ChooseWindow = std::function<Window(int width, int height)>;

/// At least the pixels that `window` needs, with the window in their coordinates.
struct Cutout {
  Raster raster;
  Window window;
};

/// All of an image, at the smallest size that a decoder offers.
inline Window whole_image(int width, int height) {
  return {{0, static_cast<double>(width), 1, 0, width}, {0, static_cast<double>(height), 1, 0, height}};
}

/// What a file held before it became bytes.
struct StoredPixels {
  enum class Kind { bytes, words, floats };

  Kind kind = Kind::bytes;
  bool has_more_pages = false;
  /// Of floats.
  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  bool has_nan = false;

  void include(double value) {
    has_nan |= !std::isfinite(value);
    if (std::isfinite(value)) low = std::min(low, value), high = std::max(high, value);
  }
  void include(const StoredPixels& other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
    has_nan |= other.has_nan;
  }
};

/// Memory that one image after another is decoded into.
struct Workspace {
  std::vector<char> file;
  std::vector<std::uint8_t> bytes;
  std::vector<float> floats;
  /// Of the image that was decoded last.
  StoredPixels stored;
};

inline constexpr std::int64_t kMaxSide = 65'535;
inline constexpr std::int64_t kMaxPixels = 200'000'000;

inline bool is_sane_size(std::int64_t width, std::int64_t height) {
  return width > 0 && height > 0 && width <= kMaxSide && height <= kMaxSide && width * height <= kMaxPixels;
}

}  // namespace gputrain::images

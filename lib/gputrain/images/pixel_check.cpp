#include "gputrain/images/pixel_check.h"

#include <fmt/format.h>
#include <span>

#include "gputrain/core/error.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kCheckedImages = 16;
/// Twelve bits stored in sixteen stay below this, of 255.
constexpr int kDark = 16;
/// Standardised pixels stay well within this.
constexpr double kMostDeviations = 20;

}  // namespace

void PixelCheck::add(const ImageSource& source, std::int64_t index) {
  const Raster raster = source.read(index, whole_image, workspace_).raster;
  const std::size_t count = static_cast<std::size_t>(raster.width) * raster.height * raster.channels;
  const StoredPixels& stored = workspace_.stored;
  stacks_ += stored.has_more_pages ? 1 : 0;
  if (raster.floats) {
    for (const float value : std::span(static_cast<const float*>(raster.pixels), count)) floats_.include(value);
  } else if (stored.kind == StoredPixels::Kind::floats) {
    floats_.include(stored);
    clips_ = true;
  } else {
    const auto bytes = std::span(static_cast<const std::uint8_t*>(raster.pixels), count);
    const int peak = std::ranges::max(bytes);
    if (stored.kind == StoredPixels::Kind::bytes) {
      brightest_ = std::max(brightest_, peak);
      darkest_ = std::min<int>(darkest_, std::ranges::min(bytes));
      return;
    }
    ++deep_;
    if (peak >= kDark) return;
    ++deep_and_dark_;
    brightest_dark_ = std::max(brightest_dark_, peak);
  }
}

void PixelCheck::merge(const PixelCheck& other) {
  floats_.include(other.floats_);
  deep_ += other.deep_;
  deep_and_dark_ += other.deep_and_dark_;
  stacks_ += other.stacks_;
  brightest_dark_ = std::max(brightest_dark_, other.brightest_dark_);
  brightest_ = std::max(brightest_, other.brightest_);
  darkest_ = std::min(darkest_, other.darkest_);
  clips_ |= other.clips_;
}

void PixelCheck::report(const std::string& what, Notes& notes) const {
  if (2 * deep_and_dark_ > deep_) {
    notes.warn(
        fmt::format(
            "16-bit {} come out black: {} of the {} that were checked have no value above {}, and 65535 is white", what,
            deep_and_dark_, deep_, brightest_dark_ * 256 + 255),
        "scale them so that white is 65535, or save them with 8 bits");
  }
  if (brightest_ == 1) {
    notes.warn(
        fmt::format("the {} come out black: those that were checked have only the values 0 and 1, and 255 is white",
                    what),
        "multiply them by 255");
  }
  if (brightest_ == 0 || (brightest_ == 255 && darkest_ == 255)) {
    notes.warn(fmt::format("the {} that were checked are all {}", what, brightest_ == 0 ? "black" : "white"),
               "the alpha channel is dropped, so save transparent drawings with a background");
  }
  const bool is_standardised = !clips_ && floats_.low < 0 && std::max(-floats_.low, floats_.high) < kMostDeviations;
  if (!is_standardised && (floats_.high > 1.5 || floats_.low < -0.5)) {
    notes.warn(
        fmt::format("the {} are floats from {:.4g} to {:.4g}, but floats are not scaled and should go from 0 to 1",
                    what, floats_.low, floats_.high),
        floats_.low >= 0 && floats_.high <= 255 ? "divide them by 255, or save them as uint8"
                                                : "scale them to that range");
  } else if (floats_.high > 0 && floats_.low >= 0 && floats_.high <= 1.01 / 255) {
    notes.warn(fmt::format("the {} come out black: they are floats up to {:.2g}, and 1 is white", what, floats_.high),
               "they may have been divided by 255 twice");
  }
  if (floats_.has_nan)
    notes.warn(fmt::format("the {} hold NaN or infinite values", what), "replace those with numbers");
  if (stacks_ > 0) {
    notes.warn(fmt::format("some {} are TIFF files with several pages, and only the first is used", what),
               "save each page that matters as a file of its own");
  }
}

void check_pixels(const ImageSource& source, const std::string& what, Notes& notes) {
  PixelCheck check;
  const std::int64_t count = std::min(source.size(), kCheckedImages);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t index = (2 * i + 1) * source.size() / (2 * count);
    try {
      if (!source.is_photograph(index)) check.add(source, index);
    } catch (const InputError&) {
      continue;  // loading it names it, or skips it
    }
  }
  check.report(what, notes);
}

}  // namespace gputrain::images

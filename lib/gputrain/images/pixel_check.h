#pragma once

#include "gputrain/images/image_source.h"

namespace gputrain::images {

/// Gathers signs that images do not come out as they were meant to.
class PixelCheck {
 public:
  /// Decodes the image. A corrupt one is an InputError.
  void add(const ImageSource& source, std::int64_t index);
  void merge(const PixelCheck& other);
  /// `what` is such as "training images".
  void report(const std::string& what, Notes& notes) const;

 private:
  Workspace workspace_;
  StoredPixels floats_;
  std::int64_t deep_ = 0;
  std::int64_t deep_and_dark_ = 0;
  std::int64_t stacks_ = 0;
  int brightest_dark_ = 0;
  int brightest_ = -1;
  int darkest_ = 255;
  bool clips_ = false;
};

/// Looks at a few images, spread over the classes.
void check_pixels(const ImageSource& source, const std::string& what, Notes& notes);

}  // namespace gputrain::images

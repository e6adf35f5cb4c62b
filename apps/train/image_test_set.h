#pragma once

#include "image_weights.h"

namespace gputrain::app {

/// The images that --evaluate scores, as `data.validation`.
struct TestSet {
  ImageData data;
  /// Whether all of some data is scored that may be the run's own after a change.
  bool may_be_training_data = false;
};

/// The run's own validation images if --data is what it trained on. Otherwise the data's validation split, or all of
/// it.
TestSet open_test_set(const cli::Arguments& arguments, const ImageWeights& weights, const ImageOptions& images,
                      Notices notices);

}  // namespace gputrain::app

#pragma once

#include "gputrain/data/images.h"
#include "gputrain/train/trainer.h"

namespace gputrain::app {

/// The data that a run was started with. A fingerprint that is not known is empty.
struct Fingerprints {
  std::string training;
  std::string validation;
};

/// Those of the run that `options` would resume. Empty for a new run, and where other data is accepted.
Fingerprints data_of_run(const TrainerOptions& options);

/// As `open_images`. But if only the rules of the first release give the `earlier` images, it uses those, and says so
/// in `options.layout` and in a warning.
ImageData open_earlier_images(const std::filesystem::path& path, ImageOptions& options, const Fingerprints& earlier);

}  // namespace gputrain::app

#include "earlier_data.h"

#include "gputrain/images/reading.h"
#include "gputrain/train/run_logger.h"

namespace gputrain::app {

namespace {

bool is_same_data(const ImageData& data, const Fingerprints& earlier) {
  return data.train->fingerprint() == earlier.training &&
         (earlier.validation.empty() || (data.validation && data.validation->fingerprint() == earlier.validation));
}

std::optional<ImageData> open_as_first_release(const Path& path, ImageOptions& options, const Fingerprints& earlier) {
  ImageOptions released = options;
  released.layout = images::kFirstReleaseLayout;
  try {
    ImageData data = open_images(path, released);
    if (!is_same_data(data, earlier)) return std::nullopt;
    data.warnings.push_back("the run keeps the images and classes that it was started with, but a new run would read " +
                            path.string() + " in another way\ncompare the classes above with `gputrain data`");
    options = released;
    return data;
  } catch (const InputError&) {
    return std::nullopt;  // so that release did not start the run
  }
}

}  // namespace

Fingerprints data_of_run(const TrainerOptions& options) {
  const auto environment = Environment::current();
  if (!train::has_run_directory(options, environment) || std::ranges::count(options.accept_change, "data") > 0)
    return {};
  try {
    const runs::RunDirectory run(train::choose_run_directory(options, environment));
    const Json settings = formats::object_field(run.description(), "settings");
    return {formats::text_field(settings, "data"), formats::text_field(settings, "validation-data")};
  } catch (const Error&) {
    return {};  // the Trainer reports what is wrong with the directory
  }
}

ImageData open_earlier_images(const Path& path, ImageOptions& options, const Fingerprints& earlier) {
  if (earlier.training.empty() || !options.layout.empty()) return open_images(path, options);
  ImageData data;
  try {
    data = open_images(path, options);
  } catch (const InputError&) {
    if (auto released = open_as_first_release(path, options, earlier)) return *released;
    throw;
  }
  return is_same_data(data, earlier) ? data : open_as_first_release(path, options, earlier).value_or(data);
}

}  // namespace gputrain::app

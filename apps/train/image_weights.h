#pragma once

#include <optional>

#include "gputrain/cli/options.h"
#include "gputrain/formats/classifier_description.h"
#include "gputrain/gputrain.h"
#include "gputrain/models/tensor_file.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::app {

/// Prints on one rank what all ranks find.
struct Notices {
  bool is_on = true;

  void note(const std::string& text) const;
  void warn(const std::string& text, const std::string& remedy) const;
};

/// The network, and how its images are prepared.
struct ImageSetup {
  std::string model;
  ImageOptions images;
};

/// What --weights names, and what is known about it.
class ImageWeights {
 public:
  /// Whether it is a run that has saved nothing so far.
  static bool is_awaited(const Path& given);

  ImageWeights(const cli::Arguments& arguments, Notices notices);

  const Path& file() const { return file_; }
  /// The run that the file lies in.
  const std::optional<runs::RunDirectory>& run() const { return run_; }
  /// For a file from before weights described themselves, it is what its run.json has: no classes, and no channels.
  const std::optional<formats::ClassifierDescription>& description() const { return description_; }
  bool names_classes() const { return description_ && !description_->classes.empty(); }

  /// The options, completed from the description. Throws if they contradict it so that no result could be right.
  ImageSetup setup(const cli::Arguments& arguments, bool trains) const;

  /// Keeps the network's own head unless the file has one for the classes of `data`.
  void load_to_train(Network& network, const ImageData& data, const ImageOptions& images) const;
  /// A network with all the weights, whose outputs are `classes`.
  std::shared_ptr<Network> load_to_use(const ImageSetup& setup, const std::vector<std::string>& classes) const;

 private:
  void adopt_transform(const cli::Arguments& arguments, bool trains, ImageSetup& setup) const;

  Notices notices_;
  std::string key_;
  Path file_;
  std::optional<runs::RunDirectory> run_;
  models::TensorFile stored_;
  std::optional<formats::ClassifierDescription> description_;
};

/// What a run on `data` writes into its weights.
formats::ClassifierDescription describe_classifier(const cli::Arguments& arguments, const ImageSetup& setup,
                                                   const ImageData& data);

}  // namespace gputrain::app

#pragma once

#include "gputrain/cli/options.h"

namespace gputrain::app {

/// The options that say how data is labelled and split. `gputrain data` and gputrain-train share them.
inline std::vector<cli::Option> reading_options() {
  return {{"val-data", "PATH", "validate on these images; `none` passes over the data's own validation split"},
          {"hold-out", "X", "the share to validate on, where the data has no split", "0.1"},
          {"labels", "FILE", "a CSV or TSV file of file names and labels (default: the one beside the images)"},
          {"val-labels", "FILE", "the same for the validation images"},
          {"file-column", "NAME", "the table's column of file names, by its heading or its number"},
          {"label-column", "NAME", "the table's column of labels, by its heading or its number"},
          {"layout", "PATTERN", "what the folders mean, as in CLASS, SPLIT/CLASS, ANY/CLASS or CLASS/images"}};
}

template <typename Options>
void read_reading_options(const cli::Arguments& arguments, Options& options) {
  options.val_data = arguments.text("val-data");
  options.hold_out = *arguments.number("hold-out", 0, 1);
  options.labels = arguments.text("labels");
  options.val_labels = arguments.text("val-labels");
  options.file_column = arguments.text("file-column");
  options.label_column = arguments.text("label-column");
  options.layout = arguments.text("layout");
}

}  // namespace gputrain::app

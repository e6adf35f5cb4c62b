#pragma once

#include "earlier_data.h"
#include "gputrain/cli/options.h"
#include "gputrain/data/images.h"

namespace gputrain::app {

/// --data, and the options that say how its images are labelled, split and prepared.
std::vector<cli::Option> image_data_options();

/// `model` is the network's name, which decides the channels and what `--normalize auto` comes to.
ImageOptions read_image_options(const cli::Arguments& arguments, const std::string& model);

/// Prints what was understood, and the warnings. One rank calls it.
void report_data(const ImageData& data);

/// For --check: reads and reports --data, or throws as a run would. Data that is not on this machine is a warning.
void check_data(const cli::Arguments& arguments, ImageOptions options, bool trains, const Fingerprints& earlier);

}  // namespace gputrain::app

#pragma once

#include "reading_options.h"

namespace gputrain::app {

/// Of `gputrain data`, and of the program that it hands over to.
inline cli::Usage data_usage() {
  cli::Usage usage{.command = "gputrain data",
                   .synopsis = "[OPTIONS] PATH",
                   .summary =
                       "Show how images are understood: the layout, splits, classes and files passed over.\n"
                       "PATH and the options are those of gputrain-train's --data.",
                   .options = reading_options(),
                   .examples = {"gputrain data photos", "gputrain data --verify --labels train.csv train_images"},
                   .rest = cli::Usage::Rest::words};
  usage.options.insert(usage.options.end(), {{"seed", "N", "decides which images are held out", "0"},
                                             {"skip-corrupt", "", "accept images in a format that is not read"},
                                             {"verify", "", "decode every image; the exit code is 1 if one is corrupt"},
                                             {"json", "", "print JSON, for scripts"}});
  return usage;
}

}  // namespace gputrain::app

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gputrain/runs/run_directory.h"

namespace gputrain::runs {

/// The result of `gputrain-train --evaluate`, which the run directory keeps in evaluations/ for the report.
struct Evaluation {
  static constexpr int kFormatVersion = 1;

  /// The name of the weights inside the run, and the path of the data. They tell one evaluation from another.
  std::string weights;
  std::string data;
  std::string date;
  double accuracy = 0;
  double loss = 0;
  std::int64_t samples = 0;
  std::vector<std::string> classes;
  /// For each class: how many images it has, and how many of them were put into it.
  std::vector<std::int64_t> class_samples;
  std::vector<std::int64_t> class_correct;
  /// A row for each true class, and a column for each predicted one. Empty if there are too many classes.
  std::vector<std::vector<std::int64_t>> confusion;
};

/// As `--json` prints it and the file has it.
Json to_json(const Evaluation& evaluation);

/// Replaces an earlier evaluation of the same weights on the same data.
void save_evaluation(const RunDirectory& run, const Evaluation& evaluation);

/// The newest first. A file that is damaged or of a later version is passed over with a warning.
std::vector<Evaluation> read_evaluations(const RunDirectory& run);

}  // namespace gputrain::runs

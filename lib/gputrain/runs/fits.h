#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gputrain/runs/run_directory.h"

// A program may train several times. Its first fit is at the top of the run directory, unless it has a name. Each other
// one is a run directory of its own, in fits/.
namespace gputrain::runs {

/// What the fit at the top is called where a name is needed.
inline constexpr const char* kTopFit = "1";

struct FitDirectory {
  std::string name;
  RunDirectory directory;
};

/// Whether it can be a folder's name on any file system and mirror.
bool is_fit_name(const std::string& name);

/// Those in fits/, in the order in which the program makes them.
std::vector<FitDirectory> inner_fits(const RunDirectory& run);
/// The same, after the one at the top. That is left out only if there are others and it was never started.
std::vector<FitDirectory> list_fits(const RunDirectory& run);
/// Throws an InputError that lists the fits, unless there is one of this name.
RunDirectory find_fit(const RunDirectory& run, const std::string& name);

/// The steps that are safe in checkpoints, over all fits. It is the measure of a run's progress.
std::int64_t saved_steps(const RunDirectory& run);

}  // namespace gputrain::runs

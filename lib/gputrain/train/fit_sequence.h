#pragma once

#include <optional>
#include <vector>

#include "gputrain/core/environment.h"
#include "gputrain/runs/run_directory.h"
#include "gputrain/train/setup.h"

namespace gputrain::train {

/// Where a call of `fit` keeps its files.
struct FitPlace {
  Path run;
  /// Its folder in fits/; empty for the top of the run directory.
  std::string folder;
  /// 1 for the run's first fit, and so on.
  std::int64_t number = 1;
  /// The fit whose weights this one starts from, if there is one, and how that ended.
  std::string earlier_fit;
  /// Why the program is on its way out, so that this fit must not start.
  std::optional<std::string> halt;
};

/// The calls of `fit` that this process has made, on rank 0. A program makes the same calls in each attempt, so each
/// finds its own checkpoints again.
class FitSequence {
 public:
  static FitSequence& of_process();

  struct Call {
    const Setup& setup;
    const Json& settings;
    /// How long the options make it, counted from step 0.
    std::int64_t steps = 0;
  };
  FitPlace place(const Call& call, const Environment& environment);

  struct End {
    std::int64_t step = 0;
    bool finished = false;
    bool finished_early = false;
    /// Why something outside the program asked it to stop, even if it finished all the same.
    std::optional<std::string> halt;
  };
  void record(const Call& call, const FitPlace& place, const End& end);

 private:
  using Weights = std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>;
  struct Entry {
    FitPlace place;
    std::string run_id;
    std::int64_t trainer = 0;
    bool is_named = false;
    Json settings;
    std::int64_t steps = 0;
    std::int64_t epochs = 0;
    Weights weights;
    End end;

    std::string name() const;
    bool shares_weights_with(const Setup& setup) const;
    bool is_continued_by(const Call& call) const;
  };
  static FitPlace new_place(const Call& call, const Path& run, const std::vector<const Entry*>& earlier);

  /// The last one to end comes last.
  std::vector<Entry> entries_;
  /// The run directory that was made up for a program that has been given none.
  Path fresh_run_;
};

}  // namespace gputrain::train

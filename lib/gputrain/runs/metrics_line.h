#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gputrain::runs {

/// The numbers at the top of one line of metrics. Reading into the same one again allocates nothing.
class MetricsLine {
 public:
  using Numbers = std::vector<std::pair<std::string, double>>;

  /// False unless `text` is a whole object with a step.
  bool read(std::string_view text);

  double step() const { return step_; }
  std::optional<double> find(std::string_view name) const;
  /// With "step" and "time" among them.
  const Numbers& numbers() const { return numbers_; }
  /// The names whose value is null, which is how a NaN or an infinity is written.
  const std::vector<std::string>& not_finite() const { return not_finite_; }

 private:
  Numbers numbers_;
  double step_ = 0;
  std::vector<std::string> not_finite_;
};

}  // namespace gputrain::runs

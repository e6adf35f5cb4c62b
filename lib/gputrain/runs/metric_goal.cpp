#include "gputrain/runs/metric_goal.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::runs {

std::optional<MetricGoal> usual_goal(const std::string& name) {
  std::string spaced = core::lower_case(name);
  std::ranges::replace_if(spaced, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');
  const auto words = core::words_of(spaced);
  const auto has_any = [&](const char* list) {
    return std::ranges::find_first_of(words, core::words_of(list)) != words.end();
  };
  const bool rises = has_any("accuracy acc auc auroc bleu dice f1 iou miou precision psnr r2 recall ssim");
  const bool falls = has_any("loss cer error mae mape mse nll perplexity rmse wer");
  if (rises == falls || has_any("neg negative minus")) return std::nullopt;
  return MetricGoal{name, rises};
}

MetricGoal parse_goal(const std::string& text, const std::string& what) {
  const auto colon = text.rfind(':');
  const std::string name(core::trim(text.substr(0, colon)));
  const std::string direction = colon == std::string::npos ? "" : core::lower_case(core::trim(text.substr(colon + 1)));
  if (name.empty() || (colon != std::string::npos && direction != "max" && direction != "min"))
    throw InputError(fmt::format("{} is '{:.80}'", what, text), "write NAME:max or NAME:min, as in mae:min");
  if (!direction.empty()) return {name, direction == "max"};
  if (const auto goal = usual_goal(name)) return *goal;
  throw InputError(fmt::format("{} is '{:.80}', which does not say whether higher or lower is better", what, text),
                   fmt::format("write {0:.80}:max or {0:.80}:min", name));
}

}  // namespace gputrain::runs

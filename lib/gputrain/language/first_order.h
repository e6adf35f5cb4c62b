#pragma once

#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>

namespace gputrain::language {

/// For a hand-written backward pass, whose results have no graph behind them.
inline void require_first_order() {
  TORCH_CHECK(!c10::GradMode::is_enabled(), "the decoder has no second derivative, so create_graph cannot be used");
}

}  // namespace gputrain::language

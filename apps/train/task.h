#pragma once

#include "gputrain/train/program/task.h"

namespace gputrain::app {

std::unique_ptr<Task> image_classification();

}  // namespace gputrain::app

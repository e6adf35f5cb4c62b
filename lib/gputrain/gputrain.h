#pragma once

// The public interface: this header and those it names. Other headers are not installed, and may change.
#include <torch/torch.h>

#include "gputrain/comm/group.h"
#include "gputrain/core/error.h"
#include "gputrain/data/dataset.h"
#include "gputrain/data/images.h"
#include "gputrain/data/loader.h"
#include "gputrain/data/sampler.h"
#include "gputrain/models/batch_norm.h"
#include "gputrain/models/networks.h"
#include "gputrain/models/recompute.h"
#include "gputrain/models/weights.h"
#include "gputrain/models/with_parameters.h"
#include "gputrain/train/autocast.h"
#include "gputrain/train/command_line.h"
#include "gputrain/train/data_parallel.h"
#include "gputrain/train/run.h"
#include "gputrain/train/trainer.h"

#pragma once

#include <string>

#include "gputrain/core/environment.h"
#include "gputrain/core/files.h"

namespace gputrain::datasets {

/// Whether `name` is meant as hf:ORG/NAME or hf:ORG/NAME@REVISION.
inline bool is_hub_name(const std::string& name) { return name.starts_with("hf:"); }

/// `model` itself, unless it is a name on the Hugging Face Hub. Then it is the folder that `gputrain fetch` filled, or
/// else a whole copy in the Hub's own cache. That folder is named after the commit, and its files may be links.
/// Needs neither the network nor Python: a name that has not been fetched is an InputError.
Path resolve_model(const std::string& model, const Environment& environment);

/// Downloads and verifies what is missing of the repository, and returns the folder that `resolve_model` will give.
Path fetch_from_hub(const std::string& name, const Environment& environment);

}  // namespace gputrain::datasets

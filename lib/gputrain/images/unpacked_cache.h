#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "gputrain/core/mapped_file.h"

namespace gputrain::images {

inline constexpr std::int64_t kMaxUnpacked = std::int64_t{64} << 30;

/// Maps what `unpack` makes of `packed`. The first process on a node to ask writes it to the user's folder
/// under TMPDIR, and the others share that copy. `part` tells apart several things that are made of one file.
std::shared_ptr<const core::MappedFile> map_unpacked(std::string_view packed,
                                                     const std::function<void(core::OutputFile&)>& unpack,
                                                     std::string_view part = {});

}  // namespace gputrain::images

#pragma once

#include <string>
#include <vector>

#include "gputrain/core/environment.h"
#include "gputrain/core/files.h"
#include "gputrain/datasets/download.h"

namespace gputrain::datasets {

/// A data set or a weight file that has a name. Its copy is the folder of that name in the cache.
struct CatalogueItem {
  enum class Kind { data, weights };

  std::string name;
  Kind kind = Kind::data;
  std::string summary;
  std::vector<Download> downloads;
  /// A distribution's copy, which serves until one is fetched.
  Path installed;
};

/// The addresses follow HF_ENDPOINT and GPUTRAIN_MIRROR.
std::vector<CatalogueItem> catalogue(const Environment& environment);

/// The Hugging Face Hub, or what HF_ENDPOINT names in its place.
std::string hub_address(const Environment& environment);

Path cache_folder(const Environment& environment);

/// The folder of a data set, or the file of weights, whether or not it has been fetched.
Path cached_path(const CatalogueItem& item, const Environment& environment);

/// `path` itself, unless it is a name in the catalogue and no such thing is in the working directory.
/// Never downloads: a name that has not been fetched is an InputError.
Path resolve_name(const Path& path, CatalogueItem::Kind kind, const Environment& environment);

}  // namespace gputrain::datasets

#pragma once

#include <string>
#include <vector>

#include "gputrain/datasets/download.h"

namespace gputrain::datasets {

/// hf:[datasets/]ORG/NAME[@REVISION].
struct HubName {
  std::string kind;        ///< "models" or "datasets"
  std::string repository;  ///< ORG/NAME
  std::string revision;    ///< Empty if none was named.

  /// As the Hub's own cache names it: "models--ORG--NAME".
  std::string folder() const;
};

/// Throws an InputError unless `name` has that form.
HubName parse_hub_name(const std::string& name);

bool is_commit(const std::string& revision);
/// For one part of a URL, or for a file's name.
std::string percent_encoded(const std::string& text);
/// Where Hugging Face's own programs keep their token and their cache.
Path hub_home(const Environment& environment);

struct HubFile {
  std::string path;
  std::uintmax_t size = 0;
  std::string algorithm;
  std::string digest;
};

/// Leaves out the copies of a model's safetensors in other formats.
std::vector<HubFile> without_duplicates(const std::vector<HubFile>& files);

/// The questions to the Hub about one repository. Hugging Face's own client neither resumes a download after it was
/// ended nor verifies one, and it would need Python.
class HubClient {
 public:
  /// Answers pass through the file `scratch`.
  HubClient(HubName name, Path scratch, Environment environment);

  std::string commit_of(const std::string& revision) const;
  std::vector<HubFile> files_of(const std::string& commit) const;
  Download source_of(const std::string& commit, const HubFile& file) const;
  void download(const std::string& commit, const HubFile& file, const Path& to) const;

 private:
  Download request(const std::string& url) const;
  Page ask(const std::string& url) const;
  std::string token_advice() const;

  HubName name_;
  Path scratch_;
  Environment environment_;
  std::string token_;
  std::string api_;
};

}  // namespace gputrain::datasets

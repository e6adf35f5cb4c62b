#pragma once

#include <set>

#include "gputrain/core/files.h"
#include "gputrain/formats/json.h"

namespace gputrain::language {

/// An object of config.json or adapter_config.json. It notes which keys were read, so that no other passes unseen.
class SettingsFile {
 public:
  explicit SettingsFile(const Path& file);

  const Json& json() const { return object_; }
  /// Null counts as absent, here and below.
  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  /// Without a default, the key must be there.
  std::int64_t integer(const std::string& key, std::int64_t min, std::int64_t max,
                       std::optional<std::int64_t> default_value = {});
  double positive(const std::string& key, std::optional<double> default_value = {});
  bool flag(const std::string& key, bool default_value = false);
  std::string choice(const std::string& key, const std::vector<std::string>& choices,
                     const std::optional<std::string>& default_value = {});
  SettingsFile object(const std::string& key);

  /// Refuses every other value.
  void allow_only(const std::string& key, const std::vector<Json>& values);
  void ignore(const std::vector<std::string>& keys) { read_.insert(keys.begin(), keys.end()); }
  /// Refuses the keys that were not read, unless they are null, false or empty.
  void refuse_the_rest() const;
  [[noreturn]] void refuse(const std::string& key, const std::string& remedy) const;

 private:
  SettingsFile(Json object, std::string file, std::string prefix)
      : object_(std::move(object)), file_(std::move(file)), prefix_(std::move(prefix)) {}
  Json take(const std::string& key, const Json& default_value);

  Json object_;
  std::string file_;
  std::string prefix_;
  std::set<std::string> read_;
};

}  // namespace gputrain::language

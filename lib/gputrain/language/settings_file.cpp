#include "gputrain/language/settings_file.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::language {

namespace {

template <typename Value>
Json json_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace

SettingsFile::SettingsFile(const Path& file)
    : SettingsFile(formats::parse_object(core::read_file(file), file), file, "") {}

Json SettingsFile::take(const std::string& key, const Json& default_value) {
  read_.insert(key);
  if (has(key)) return object_[key];
  if (!default_value.is_null()) return default_value;
  throw InputError(fmt::format("{} has no {}{}", file_, prefix_, key), "use the file that was saved with the weights");
}

void SettingsFile::refuse(const std::string& key, const std::string& remedy) const {
  throw InputError(fmt::format("{} sets {}{:.80} to {:.120}, which gputrain does not implement", file_, prefix_, key,
                               formats::to_text(object_.value(key, Json()))),
                   remedy);
}

std::int64_t SettingsFile::integer(const std::string& key, std::int64_t min, std::int64_t max,
                                   std::optional<std::int64_t> default_value) {
  const Json value = take(key, json_or_null(default_value));
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(min) || number > static_cast<double>(max))
    refuse(key, fmt::format("it must be a whole number from {} to {}", min, max));
  return std::llround(number);
}

double SettingsFile::positive(const std::string& key, std::optional<double> default_value) {
  const Json value = take(key, json_or_null(default_value));
  if (!value.is_number() || value.get<double>() <= 0) refuse(key, "it must be a number above 0");
  return value;
}

bool SettingsFile::flag(const std::string& key, bool default_value) {
  const Json value = take(key, default_value);
  if (!value.is_boolean()) refuse(key, "it must be true or false");
  return value;
}

std::string SettingsFile::choice(const std::string& key, const std::vector<std::string>& choices,
                                 const std::optional<std::string>& default_value) {
  const Json value = take(key, json_or_null(default_value));
  allow_only(key, {choices.begin(), choices.end()});
  return value;
}

SettingsFile SettingsFile::object(const std::string& key) {
  Json value = take(key, Json::object());
  if (!value.is_object()) refuse(key, "it must be an object");
  return {std::move(value), file_, prefix_ + key + "."};
}

void SettingsFile::allow_only(const std::string& key, const std::vector<Json>& values) {
  read_.insert(key);
  if (!has(key) || std::ranges::count(values, object_[key]) > 0) return;
  std::vector<std::string> texts;
  texts.reserve(values.size());
  for (const Json& value : values) texts.push_back(formats::to_text(value));
  refuse(key, "it can be " + core::join(texts, " or "));
}

void SettingsFile::refuse_the_rest() const {
  for (const auto& [key, value] : object_.items()) {
    if (read_.contains(key) || value.empty() || value == Json(false)) continue;
    refuse(key, "if you know that it does not change what the model computes, delete it in a copy of the folder");
  }
}

}  // namespace gputrain::language

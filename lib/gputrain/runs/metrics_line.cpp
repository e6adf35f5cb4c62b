#include "gputrain/runs/metrics_line.h"

#include <algorithm>

#include "gputrain/formats/json.h"

namespace gputrain::runs {

namespace {

/// Takes the numbers at the top of an object. Building no tree makes a long file several times quicker.
class NumberReader : public Json::json_sax_t {
 public:
  NumberReader(MetricsLine::Numbers& numbers, std::vector<std::string>& not_finite)
      : numbers_(numbers), not_finite_(not_finite) {}

  bool read(std::string_view text) {
    not_finite_.clear();
    if (!text.starts_with('{') || !Json::sax_parse(text, this)) return false;
    numbers_.resize(count_);
    return true;
  }

  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool number_integer(std::int64_t value) override { return take(static_cast<double>(value)); }
  bool number_unsigned(std::uint64_t value) override { return take(static_cast<double>(value)); }
  bool key(std::string& name) override {
    if (count_ == numbers_.size()) numbers_.emplace_back();
    numbers_[count_].first = name;
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return ++depth_ < 64; }
  bool start_array(std::size_t /*size*/) override { return ++depth_ < 64; }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool null() override {
    if (depth_ == 1) not_finite_.push_back(numbers_[count_].first);
    return true;
  }
  bool boolean(bool /*value*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool parse_error(std::size_t /*place*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

 private:
  bool take(double value) {
    if (depth_ == 1) numbers_[count_++].second = value;
    return true;
  }

  MetricsLine::Numbers& numbers_;
  std::vector<std::string>& not_finite_;
  std::size_t count_ = 0;
  int depth_ = 0;
};

}  // namespace

bool MetricsLine::read(std::string_view text) {
  const auto step = NumberReader(numbers_, not_finite_).read(text) ? find("step") : std::nullopt;
  step_ = step.value_or(0);
  return step.has_value();
}

std::optional<double> MetricsLine::find(std::string_view name) const {
  const auto found = std::ranges::find(numbers_, name, &Numbers::value_type::first);
  return found == numbers_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace gputrain::runs

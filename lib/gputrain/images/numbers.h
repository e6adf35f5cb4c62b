#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gputrain::images {

/// How a number is stored.
struct NumberType {
  /// As NumPy has them: 'b' for a truth value, 'u', 'i' or 'f'.
  char kind = 'u';
  std::int64_t width = 1;
  bool is_big_endian = false;
};

double read_number(const char* bytes, const NumberType& type);

/// Throws an InputError about `file` unless `value` is a whole number.
std::int64_t whole_label(double value, const std::string& file);

}  // namespace gputrain::images

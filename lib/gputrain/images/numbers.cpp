#include "gputrain/images/numbers.h"

#include <bit>
#include <cmath>
#include <fmt/format.h>

#include "gputrain/core/error.h"

namespace gputrain::images {

double read_number(const char* bytes, const NumberType& type) {
  std::uint64_t bits = 0;
  for (std::int64_t i = 0; i < type.width; ++i) {
    bits = bits << 8U | static_cast<std::uint8_t>(bytes[type.is_big_endian ? i : type.width - 1 - i]);
  }
  const std::int64_t spare = 64 - 8 * type.width;
  if (type.kind == 'i') return static_cast<double>(static_cast<std::int64_t>(bits << spare) >> spare);
  if (type.kind != 'f') return static_cast<double>(bits);
  if (type.width == 8) return std::bit_cast<double>(bits);
  if (type.width == 4) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  // A half has a sign, five bits of exponent and ten of fraction.
  const auto exponent = static_cast<int>(bits >> 10U & 31U);
  const auto fraction = static_cast<double>((bits & 1023U) + (exponent == 0 ? 0 : 1024));
  return exponent == 31 ? NAN : std::ldexp(bits >> 15U == 0 ? fraction : -fraction, std::max(exponent, 1) - 25);
}

std::int64_t whole_label(double value, const std::string& file) {
  if (value == std::floor(value) && std::abs(value) < 1e15) return static_cast<std::int64_t>(value);
  throw InputError(fmt::format("{} has the label {}, which is not the number of a class", file, value),
                   "give each image a whole number from 0 on");
}

}  // namespace gputrain::images

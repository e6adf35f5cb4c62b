#pragma once

#include "gputrain/images/raster.h"

namespace gputrain::data {

using images::Cutout;
using images::Raster;
using images::Span;
using images::Window;

/// Writes the window as floats from 0 to 1, with the raster's channels. The filter is Pillow's bilinear
/// one, which widens as an image shrinks; unlike Pillow, nothing is rounded to bytes on the way.
void resample(const Cutout& cutout, float* result);

/// The same from bytes to bytes, rounded once, at the end.
void resample(const Cutout& cutout, std::uint8_t* result);

}  // namespace gputrain::data

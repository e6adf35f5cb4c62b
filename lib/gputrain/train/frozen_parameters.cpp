#include "gputrain/train/frozen_parameters.h"

#include "gputrain/core/error.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/train/shards/parameter_share.h"

namespace gputrain::train {

namespace {

models::Tensors skipped_parameters(const Setup& setup) {
  models::Tensors skipped;
  for (const auto& item : setup.model->named_parameters()) {
    if (setup.options.skip_frozen && item->defined() && !item->requires_grad()) skipped[item.key()] = item.value();
  }
  return skipped;
}

}  // namespace

models::Tensors state_to_save(const Setup& setup) {
  models::Tensors state = models::state_of(*setup.model);
  for (const auto& [name, parameter] : skipped_parameters(setup)) state.erase(name);
  return state;
}

std::string frozen_digest(const Setup& setup) {
  // A prime, so that the values do not all come from one column. Stored runs depend on it.
  constexpr std::int64_t kValues = 1021;
  formats::Checksum checksum;
  for (const auto& [name, parameter] : skipped_parameters(setup)) {
    const std::int64_t stride = parameter.numel() / kValues + 1;
    const ParameterShare* share = ParameterShare::of(parameter);
    const torch::Tensor sample = share != nullptr
                                     ? share->sample(stride)
                                     : parameter.reshape(-1).slice(0, 0, parameter.numel(), stride).contiguous().cpu();
    checksum.add({static_cast<const char*>(sample.const_data_ptr()), sample.nbytes()});
  }
  return checksum.hex().substr(0, 12);
}

void require_no_skipped_parameter(const Setup& setup, const models::Tensors& saved) {
  for (const auto& [name, parameter] : skipped_parameters(setup)) {
    if (!saved.contains(name)) continue;
    throw InputError("the checkpoint holds " + name + ", which is frozen now, so skip_frozen would lose its values",
                     "switch skip_frozen off, or load these weights yourself and use another --run-dir");
  }
}

}  // namespace gputrain::train

#pragma once

#include "image_weights.h"

namespace gputrain::app {

/// --predict, in image_prediction.cpp.
void predict(Group& group, const cli::Arguments& arguments, const ImageWeights& weights, const TrainerOptions& options);

/// --evaluate, in image_evaluation.cpp.
void evaluate(Group& group, const cli::Arguments& arguments, const ImageWeights& weights,
              const TrainerOptions& options);

/// The cross-entropy of a batch.
Loss summed_loss(const torch::Tensor& logits, const torch::Tensor& labels, double label_smoothing = 0);
/// "loss" and "accuracy".
std::map<std::string, Loss> classifier_metrics(const torch::Tensor& logits, const torch::Tensor& labels);

}  // namespace gputrain::app

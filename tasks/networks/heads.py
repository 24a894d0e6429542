"""Linear classifiers with a ridge, fitted afresh to judge a v."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

STEPS = 100


@torch.no_grad()
def fit_heads(features: Tensor, labels: Tensor, classes: int, ridge: float) -> Tensor:
    """The W, `[heads, width, classes]`, that minimise mean cross-entropy + ridge/2·‖W‖².

    `features` is `[heads, rows, width]`. Nesterov's steps start from zero, so W stays a combination of the
    rows, and the steps need only the rows' products with each other.
    """
    with torch.autocast(features.device.type, enabled=False):
        features = features.float()
        products, targets = features @ features.mT / len(labels), one_hot(labels, classes).to(features)
        # Softmax's curvature is at most a half, and a norm bounds the largest eigenvalue.
        rate = 1 / (torch.linalg.matrix_norm(products, keepdim=True) / 2 + ridge)
        momentum = (1 - (rate * ridge).sqrt()) / (1 + (rate * ridge).sqrt())
        reached = ahead = features.new_zeros(len(features), *targets.shape)
        for _ in range(STEPS):
            slope = (products @ ahead).softmax(-1) - targets + ridge * ahead
            reached, before = ahead - rate * slope, reached
            ahead = reached + momentum * (reached - before)
        return features.mT @ reached / len(labels)

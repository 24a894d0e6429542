"""A `torch.nn.Module` as a function of one flat vector θ."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bisweep.methods import UsageError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class FlatModule:
    """θ is the parameters that require a gradient; the rest, and the buffers, stay as they are.

    The module runs in evaluation mode, because f and g must be functions of (v, θ) and means over rows.
    """

    def __init__(self, module: nn.Module) -> None:
        for name, layer in module.named_modules():
            if isinstance(layer, _BATCH_NORMS) and not layer.num_batches_tracked:
                raise UsageError(
                    f"the BatchNorm layer {name!r} has no trained statistics, and a batch's own would make "
                    "each row's loss depend on the others. Use GroupNorm or LayerNorm, or pretrain it."
                )
        self.module = module.eval()
        trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not trained:
            raise UsageError(f"{type(module).__name__} has no parameter that requires a gradient")
        self.theta0 = torch.cat([each.detach().reshape(-1) for each in trained.values()])
        self._shapes = {name: each.shape for name, each in trained.items()}

    def parameters(self, theta: Tensor) -> dict[str, Tensor]:
        pieces = theta.split([shape.numel() for shape in self._shapes.values()])
        return {
            name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def __call__(self, parameters: dict[str, Tensor], inputs: Tensor) -> Tensor:
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            return torch.func.functional_call(self.module, parameters, (inputs,))

    def trained(self, theta: Tensor) -> nn.Module:
        """An ordinary copy of the module that holds θ, on the CPU."""
        module = deepcopy(self.module).cpu()
        for name, value in self.parameters(theta).items():
            module.get_parameter(name).detach().copy_(value)
        return module

"""Tasks that are made of PyTorch modules."""

import sys

from bisweep.tasks import retraining
from bisweep.tasks.modules import network, saving

# Models that 0.2.0 pickled find their classes under these names.
_MOVED = {"baseline": retraining, "network_as_modules": network, "recipe": saving}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})

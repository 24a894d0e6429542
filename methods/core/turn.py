"""What the optimisers do during one outer step."""

from collections.abc import Mapping

from torch import Tensor

from bisweep.methods.core.adam import Moments
from bisweep.methods.core.rowwise import PerRow, sub_scaled
from bisweep.methods.core.state import State


class Turn:
    """Moves θ and its copies through one outer step, and collects Adam's moments for the next state.

    `descend` and `sgd` take and return bare tensors, so the moments cannot travel with their results.
    """

    def __init__(self, memory: Mapping[str, Tensor], adam: bool) -> None:
        self._adam = adam
        self._memory = memory
        self._moments: dict[str, Moments] = {}
        self._reached: dict[str, Tensor] = {}
        self._descents = 0
        self.moved_v = False
        #: Adam's moments after the latest move, for a method that differentiates through it.
        self.latest: Moments | None = None

    def next_descent(self) -> str:
        """A name for a descent's variable. The nth descent of a step goes on from the nth of the last."""
        self._descents += 1
        return f"descent{self._descents}"

    def moments(self, name: str, like: Tensor) -> Moments:
        return self._moments.get(name) or Moments.read(self._memory, name, like)

    def move(self, name: str, x: Tensor, direction: Tensor, rate: PerRow) -> Tensor:
        if self._adam:
            self.latest = self._moments[name] = self.moments(name, x).after(direction)
            self._reached[name] = self._moments[name].move(x, rate)
        else:
            self._reached[name] = sub_scaled(x, rate, direction)
        return self._reached[name]

    def aside(self) -> "Turn":
        """A turn that starts where this one stands, and leaves no trace in it."""
        other = Turn(self._memory, self._adam)
        other._moments, other._descents = dict(self._moments), self._descents
        return other

    def close(self, state: State) -> State:
        for name, moments in self._moments.items():
            state = state.update(**moments.named(name))
        return state

    def moved_by_hand(self, before: State, after: State) -> dict[str, bool]:
        """Whether the step changed v, and θ, by some other route than the optimisers."""
        ours = (before.theta, *self._reached.values())
        return {
            "v": after.v is not before.v and not self.moved_v,
            "theta": not any(after.theta is each for each in ours),
        }

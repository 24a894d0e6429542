"""A final run's model: the task's `predict`, as a module of those parts of a batch that it reads."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError, UsageError
from bisweep.tasks.base import Predictor
from bisweep.tasks.modules.calls import blaming, cloned, map_tensors, seeded, tensors_of, with_weight
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.members import Members, NoModel, output_in_outer
from bisweep.tasks.modules.parameters import Networks, build

FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    """Trained modules, kept as the task that builds them and the values that training gave them.

    Pickling the modules would store a frozen backbone, and would fail on any attribute that cannot be copied.
    """

    task: Members
    seed: int
    #: By their names within (v, θ).
    stored: dict[str, Tensor]
    #: The norm of each tensor that is left out, by which it is recognised.
    left_out: dict[str, float]
    format: int = FORMAT

    @staticmethod
    def of(task: Members, seed: int, networks: Networks, with_frozen: bool) -> "Recipe":
        """The recipe of what the modules hold now."""
        frozen = set() if with_frozen else set(map(id, networks.frozen()))
        tensors = _named(networks.both)
        stored = {name: x.detach().to("cpu", copy=True) for name, x in tensors.items() if id(x) not in frozen}
        return Recipe(task, seed, stored, {name: _norm(x) for name, x in tensors.items() if id(x) in frozen})

    def modules(self, in_use: Networks | None = None) -> tuple[nn.Module, nn.Module]:
        """Builds the trained modules, on the CPU and in evaluation mode."""
        both = nn.ModuleList(build(self.task, self.seed))
        if in_use and set(map(id, both.parameters())) & set(map(id, in_use.trainable.tensors)):
            both = deepcopy(both)  # the task hands out the same modules every time
        tensors = _named(both.cpu())
        for name, norm in self.left_out.items():
            if name not in tensors or abs(_norm(tensors[name]) - norm) > 1e-4 * norm:
                raise UsageError(
                    f"{self.task.label('modules')} no longer gives the frozen {name.partition('.')[2]!r} "
                    "that the model was trained with"
                )
        for name, value in self.stored.items():
            tensors[name].data = value.clone()
        return both[0].eval(), both[1].eval()


@dataclass(frozen=True)
class Form:
    """How the model's inputs go into a batch."""

    example: Any
    #: By name, the place of each input among the batch's tensors.
    places: dict[str, int]
    #: Whether the other tensors, such as labels, can be None. If not, the example's first row stands in.
    omits: bool = True

    def inputs(self, batch: Any) -> Tensor | dict[str, Tensor]:
        found = {name: tensors_of(batch)[place] for name, place in self.places.items()}
        return found if len(found) > 1 or isinstance(batch, Mapping) else next(iter(found.values()))

    def batch(self, inputs: Tensor | Mapping[str, Tensor]) -> Any:
        given = [inputs] if isinstance(inputs, Tensor) else [inputs[name] for name in self.places]
        by_place, first = dict(zip(self.places.values(), given, strict=True)), given[0]

        def stand_in(example: Tensor) -> Tensor | None:
            rows = example[:1].expand(first.shape[0], *example.shape[1:]) if example.dim() else example
            return None if self.omits else rows.to(first.device)

        parts = enumerate(tensors_of(self.example))
        tensors = [by_place[at] if at in by_place else stand_in(x) for at, x in parts]
        return _with_tensors(self.example, tensors)


class Model(nn.Module):
    """The task's `predict` as a module. It takes one tensor, or a dictionary of them."""

    def __init__(self, recipe: Recipe, form: Form, refitted: nn.Module | None, modules: Any = None) -> None:
        super().__init__()
        self._made_from = recipe, form, refitted
        v, theta = modules or recipe.modules()
        self.v: nn.Module = v
        self.theta = theta if refitted is None else refitted
        self.eval()

    def forward(self, inputs: Tensor | Mapping[str, Tensor]) -> Tensor:
        recipe, form, _ = self._made_from
        return _predict(recipe.task, self.v, self.theta, form.batch(inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._made_from


def saved_model(learner: ModuleLearner, row: int) -> Predictor:
    """One configuration's model, on the CPU. Raises `NoModel` if the task does not show what that is."""
    task, networks, seed = learner.task, learner.cache.networks, learner.pack.seed
    # Frozen weights that are outweighed by the trained ones are worth a model that loads without bisweep.
    whole = sum(x.numel() for x in networks.frozen()) <= sum(x.numel() for x in networks.trainable.tensors)
    with learner.modules(row) as (_, theta):
        refitted = None if theta is networks.theta.module else deepcopy(theta).cpu()
        recipe = Recipe.of(task, seed, networks, whole)
    v, theta = modules = recipe.modules(networks)
    theta = theta if refitted is None else refitted

    reader = learner.cache.reader
    example, other = (map_tensors(Tensor.cpu, reader.first("val2", rows)[0]) for rows in (3, 5))
    with blaming(task.label("predict")), seeded(0):
        if not task.overrides("predict"):
            _check_that_v_comes_first(task, v, theta, example)
        with torch.no_grad():
            form = _find_form(task, v, theta, example, other)
    return Predictor(Model(recipe, form, refitted, modules), form.inputs(example), exports=whole)


def _predict(task: Members, v: nn.Module, theta: nn.Module, batch: Any) -> Tensor:
    return task.predict(v, theta, task.features(v, cloned(batch)))


def _check_that_v_comes_first(task: Members, v: nn.Module, theta: nn.Module, batch: Any) -> None:
    """Raises `NoModel` if `outer` goes on to change θ's output with v, as in `theta(x) * v.scale`."""
    label, losses = task.label("outer"), []

    def outer(*arguments: Any) -> Tensor:
        losses.append(with_weight(label, task.outer(*arguments))[0])
        return losses[-1]

    parameters = [parameter for parameter in v.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        output = output_in_outer(outer, label, v, theta, task.features(v, cloned(batch)))
        if not (losses and output.requires_grad):
            return
        # With the output's own way to v cut, what is left of the gradient in v has bypassed it.
        with output.register_hook(lambda gradient: gradient * 0):
            bypassed = torch.autograd.grad(losses[0], parameters, allow_unused=True)
        if not any(gradient is not None and gradient.any() for gradient in bypassed):
            return
        # A penalty on v bypasses it too, but is the same whatever θ returns.
        with theta.register_forward_hook(lambda _, given, made: map_tensors(lambda x: x.detach() * 2, made)):
            loss = outer(v, theta, task.features(v, cloned(batch)))
        again = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    if not all(a is None or torch.allclose(a, b) for a, b in zip(bypassed, again, strict=True)):
        raise NoModel(f"{label} applies v after theta")


def _find_form(task: Members, v: nn.Module, theta: nn.Module, example: Any, other: Any) -> Form:
    """Finds the model's inputs: the tensors of a batch whose change would change the output."""

    def output_of(batch: Any) -> Tensor:
        with seeded(0):  # a model may draw samples even in evaluation mode
            return _predict(task, v, theta, batch)

    expected, expected_of_other = output_of(example), output_of(other)
    if not isinstance(expected, Tensor):
        raise ObjectiveError(f"{task.label('predict')} must return a tensor, not {type(expected).__name__}")

    def gives(batch: Any, output: Tensor) -> bool:
        try:
            return torch.allclose(output_of(batch), output, 1e-5, 1e-7, equal_nan=True)
        except Exception:
            return False

    tensors, places = tensors_of(example), {}
    entries = example if isinstance(example, Mapping) else {}
    keys = [key for key in entries if isinstance(entries[key], Tensor)]
    names = keys if len(keys) == len(tensors) else []  # only a flat dictionary names all its tensors
    for place, tensor in enumerate(tensors):
        stripes = (torch.arange(tensor.numel()) % 2).reshape(tensor.shape).to(tensor.dtype)
        changes = (torch.zeros_like(tensor), torch.ones_like(tensor), stripes)
        batches = (_with_tensors(example, [*tensors[:place], x, *tensors[place + 1 :]]) for x in changes)
        if not all(gives(batch, expected) for batch in batches):
            places[str(names[place]) if names else f"input_{place}"] = place
    # A θ that is still zero ignores its input, which by custom comes first.
    places = places or {str(names[0]) if names else "input_0": 0}
    for form in (Form(example, places), Form(example, places, omits=False)):
        if tensors and gives(form.batch(form.inputs(other)), expected_of_other):
            return form
    raise NoModel(f"the output of {task.label('predict')} does not follow from the tensors of a batch")


def _with_tensors(batch: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def _named(both: nn.Module) -> dict[str, Tensor]:
    return {**dict(both.named_parameters()), **dict(both.named_buffers())}


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().float().nan_to_num(0, 0, 0).norm())

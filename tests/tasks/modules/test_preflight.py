"""A wrong derivative never passes in silence, and an ordinary network is never refused."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from bisweep.methods import Objective, ObjectiveError, Point, Problem, UsageError
from bisweep.tasks import BilevelLearner, NetworkTask, Preflight, Task
from bisweep.tasks.contract import check_task


def preflight(task, *methods):
    task.prepare()
    return task.preflight({name: task.configure(name) for name in methods or ("bome", "itd")})


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def around(function):
    return lambda task: nn.Sequential(nn.Linear(16, 6), Applying(function), nn.Linear(6, 3))


def tanh_whose_backward(is_given):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            ctx.save_for_backward(inputs)
            return inputs.tanh()

        backward = staticmethod(is_given)

    return Tanh.apply


def slope(ctx, gradient):
    return gradient * (1 - ctx.saved_tensors[0].tanh() ** 2)


def straight_through(inputs):
    return inputs + (inputs.sign() - inputs).detach()


def test_relu_and_pooling_pass_in_float32_with_casts_of_their_own(made, weighted):
    def modules(task):
        layers = [nn.Unflatten(1, (1, 4, 4)), nn.Upsample(16)]
        for inputs in (1, 16):
            layers += [nn.Conv2d(inputs, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
            nn.init.zeros_(layers[-3].bias)
        layers += [nn.BatchNorm2d(16), nn.Flatten(), Applying(torch.Tensor.float), nn.Linear(256, 3)]
        return weighted.modules(task)[0].float(), nn.Sequential(*layers)

    def dataset(task, split, seed):
        inputs, *rest = weighted.dataset(task, split, seed).tensors
        return TensorDataset(inputs.float().relu(), *rest)  # a black background sits on every kink

    assert preflight(made(modules=modules, dataset=dataset)) == Preflight({}, [])


def test_layers_whose_own_derivatives_would_not_do_pass(made):
    def network(task):
        tokens = Applying(lambda inputs: inputs.long().abs())
        embedding = nn.Embedding(9, 2, padding_idx=0, sparse=True)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 6))
        return nn.Sequential(tokens, embedding, nn.Flatten(), normed, nn.Hardsigmoid(), nn.Linear(6, 3))

    assert preflight(made(network=network)) == Preflight({}, [])


def test_a_gradient_that_is_off_by_a_thousandth_is_refused(made):
    task = made(network=around(tanh_whose_backward(lambda ctx, gradient: 1.001 * slope(ctx, gradient))))
    with pytest.raises(ObjectiveError, match=r"`inner`, the gradient in theta differs .* by 0\.\d+%"):
        preflight(task, "bome")


@pytest.mark.parametrize(
    ("backward", "cause"),
    [
        (torch.autograd.function.once_differentiable(slope), "once_differentiable"),
        (lambda ctx, gradient: gradient * slope(ctx, 1).detach(), "second derivative in theta differs"),
    ],
)
def test_a_missing_second_derivative_refuses_only_the_methods_that_take_one(backward, cause, made):
    task = made(network=around(tanh_whose_backward(backward)))
    found = preflight(task, "bome", "itd", "soba", "f2sa")
    assert found.refused.keys() == {"itd", "soba"} and not found.warnings
    assert cause in found.refused["itd"]
    assert {"bome", "f2sa"} <= set(found.refused["itd"].split(": ")[-1].split(", ")) - {"aid_cg"}
    with pytest.raises(AssertionError, match=cause):
        check_task(task, "itd")


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_that_drops_gradients_is_refused(made):
    class Reentrant(nn.Linear):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=True)

    with pytest.raises(ObjectiveError, match="use_reentrant=True"):
        preflight(made(network=lambda task: nn.Sequential(Reentrant(16, 6), nn.Linear(6, 3))))


def test_a_task_can_say_that_its_gradient_is_meant_to_differ(made):
    with pytest.raises(ObjectiveError, match="exact_gradients = False"):
        preflight(made(network=around(straight_through)))
    assert preflight(made(network=around(straight_through), exact_gradients=False)) == Preflight({}, [])


def test_a_wrong_gradient_is_refused_in_a_network_task_too(weighted):
    class Binary(NetworkTask):
        network = around(straight_through)

        def split(self, name, seed):
            inputs, labels, _ = weighted().dataset(name, seed).tensors
            return inputs.float(), labels

    with pytest.raises(ObjectiveError, match="gradient in theta differs"):
        preflight(Binary())


def of_functions(inner):
    class Functions(Task):
        def learner(self, pack):
            problem = Problem.from_functions(lambda v, theta: (theta - 2).square().sum(), inner)
            return BilevelLearner(pack, problem, torch.ones(3), torch.zeros(3))

        def validate(self, learner):
            return {"val2_loss": learner.state.theta.norm(dim=1)}

    return Functions()


def test_a_wrong_gradient_is_refused_in_plain_functions_too():
    with pytest.raises(ObjectiveError, match="gradient in v differs"):
        preflight(of_functions(lambda v, theta: (theta - v * v.detach()).square().sum()))


def test_a_v_that_has_no_gradient_is_refused(made, weighted):
    unused = made(inner=lambda task, v, *rest: weighted.outer(task, v, *rest) + v.weights.square().sum())
    for task in (unused, of_functions(lambda v, theta: theta.square().sum())):
        with pytest.raises(ObjectiveError, match="has a gradient in v, so no method can learn it"):
            preflight(task)
    rounded = of_functions(lambda v, theta: (theta - v.round()).square().sum())
    assert preflight(rounded, "bome", "itd", "pzobo").refused.keys() == {"bome", "itd"}
    far_off = of_functions(lambda v, theta: theta.square().sum() + (theta - v).relu().square().sum())
    assert not preflight(far_off).refused


def test_randomness_of_its_own_is_refused(made):
    generator = torch.Generator()
    task = made(network=around(lambda inputs: inputs + torch.rand(inputs.shape, generator=generator)))
    with pytest.raises(ObjectiveError, match="two values at one point"):
        preflight(task)


def by_hand(**factors):
    """A task whose f and g are ½‖θ − v‖², with some closed forms scaled wrongly."""

    @dataclass
    class Square(Point):
        gap: torch.Tensor
        value = property(lambda self: self.gap.square().sum(dim=1, keepdim=True) / 2)
        grad_v = property(lambda self: -self.gap * factors.get("grad_v", 1))
        grad_theta = property(lambda self: self.gap)

        def hvp(self, u):
            return u

        def mixed(self, u):
            return -u * factors.get("mixed", 1)

    class Squares(Objective):
        def at(self, v, theta):
            return Square(theta - v)

    class ByHand(Task):
        def learner(self, pack):
            return BilevelLearner(pack, Problem(Squares(), Squares()), torch.ones(5), torch.zeros(5))

        def validate(self, learner):
            return {"val2_loss": learner.state.theta.norm(dim=1)}

    return ByHand()


def test_hand_written_derivatives_are_checked_too():
    assert preflight(by_hand()) == Preflight({}, [])
    assert preflight(by_hand(mixed=1.001)).refused.keys() == {"itd"}
    with pytest.raises(ObjectiveError, match="gradient in v differs"):
        preflight(by_hand(grad_v=1.001))


def spoiling(name, change):
    def dataset(task, split, seed):
        rows = super(type(task), task).dataset(split, seed)
        return change(*rows.tensors) if split == name else rows

    return {"dataset": dataset}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"modules": lambda task: nn.Linear(2, 2)}, r"two modules, v and theta, not \(Linear\)"),
        ({"modules": lambda task: (torch.ones(3), nn.Linear(2, 2))}, r"not \(Tensor, Linear\)"),
        ({"modules": lambda task: (nn.Tanh(), nn.Linear(2, 2))}, "v's module Tanh has no parameter"),
        ({"modules": lambda task: (nn.Linear(2, 2),) * 2}, "parameter 'weight' in v too"),
        ({"modules": lambda task: (nn.Linear(2, 2), nn.LazyLinear(2))}, "is lazy"),
        (spoiling("val1", lambda *parts: parts), "for 'val1' must return a map-style data set"),
        (spoiling("val2", lambda *parts: []), "for 'val2' has no rows"),
        (spoiling("val2", lambda x, y, i: TensorDataset(x[:, :5], y)), "batch of 'val2', raised .* shapes"),
        (spoiling("val1", lambda x, y, i: TensorDataset(x.float(), y)), "batch of 'val1', raised .* dtype"),
        (
            spoiling("train", lambda x, y, i: TensorDataset(x, y + 3 * (i == 23), i)),
            "'train', .* out of bounds",
        ),
        (spoiling("val1", lambda x, y, i: TensorDataset(x / (i != 7)[:, None], y)), "not finite .* 'val1'"),
        (spoiling("val2", lambda x, y, i: [x[0], x[1, :3]]), "`collate` of rows from the data set of 'val2'"),
        (
            {"outer": lambda task, v, theta, batch: theta(batch[0])},
            r"`outer` must return a scalar, .* \(24, 3\)",
        ),
        ({"outer": lambda task, v, theta, batch: 1.0}, "`outer` must return a tensor, not float"),
        ({"inner": lambda task, v, theta, batch: v.weights.sum()}, "`inner` does not depend on theta"),
        ({"metrics": lambda task, v, theta, batch: torch.ones(())}, "`metrics` must return a dictionary"),
        ({"metrics": lambda task, v, theta, batch: {"loss": batch[1]}}, "for 'loss', must return a scalar"),
        ({"metrics": lambda task, v, theta, batch: {"error": 1.0}}, "'val2_loss' among them"),
        ({"project": lambda task, v: v.clamp_(0, 1)}, "`project` raised AttributeError"),
        (
            {"paired_rows": True} | spoiling("val1", lambda x, y, i: TensorDataset(x[:5], y[:5])),
            "not 5 and 24",
        ),
    ],
)
def test_a_mistake_is_named(members, message, made):
    with pytest.raises(UsageError, match=message):
        preflight(made(**members))


def test_the_preflight_never_opens_test_and_the_contract_holds(made):
    task = made(**spoiling("test", lambda *parts: 1 / 0))
    assert preflight(task) == Preflight({}, [])
    check_task(made(), "soba")

"""What every task must do on a GPU."""

import io

import cloudpickle
import pytest
import torch
from torch.utils._pytree import tree_leaves

from bisweep.orchestrator.training.devices import repeatable
from bisweep.tasks import Pack


def on_cpu(contents):
    return all(leaf.is_cpu for leaf in tree_leaves(contents) if isinstance(leaf, torch.Tensor))


def advanced(learner, steps):
    for _ in range(steps):
        learner.advance()
    return learner


@pytest.fixture
def through_a_file():
    def reload(saved):
        torch.save(saved, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    return reload


def numbers(learner):
    learned = [learner.learned(row) for row in range(len(learner.pack.rows))]
    return torch.cat([leaf.double().flatten() for leaf in tree_leaves(learned) if torch.is_tensor(leaf)])


@pytest.fixture
def check_on_cuda(cuda, through_a_file):
    """A pack on the GPU resumes to the last bit, and leaves results that need no GPU to read.

    It also ends where the CPU's does, to within `tolerance` of the way that it has come. None leaves that
    out, for dropout, whose masks differ between devices.
    """

    def check(task, rows, steps=4, tolerance=0.01):
        def started(device):
            return task.learner(Pack(rows, device=device, final=True))

        with repeatable(cuda):
            first, resumed = started(cuda), started(cuda)
            steps = min(steps, first.length or steps)
            advanced(first, steps // 2)
            saved = [first.save(row) for row in range(len(rows))]
            resumed.load(through_a_file(saved))
            straight = advanced(started(cuda), steps)
            assert numbers(advanced(resumed, steps - steps // 2)).equal(numbers(straight))

            scores = task.test(straight) | ({} if task.is_stream else task.validate(straight))
            assert not straight.diverged().any()
            assert all(score.numel() == len(rows) for score in (scores | straight.diagnostics()).values())
            assert on_cpu([saved, straight.learned(0), task.details(straight, 0)])
            if predictor := cloudpickle.loads(cloudpickle.dumps(task.predictor(straight, 0))):
                assert on_cpu([predictor.example, predictor.module(predictor.example)])

        if tolerance is not None:
            cpu = started(torch.device("cpu"))
            start, end = numbers(cpu), numbers(advanced(cpu, steps))
            assert (numbers(straight) - end).norm() <= tolerance * (end - start).norm() + 1e-5 * end.norm()

    return check

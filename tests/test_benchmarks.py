"""Each benchmark command in the manual runs, at a token size. Its timings are not judged."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bisweep.tasks import TASKS

CHECKOUT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text() for page in sorted(CHECKOUT.glob("docs/**/*.md"))).replace("\\\n", " ")
#: All but those that need a FOLDER of data from the reader.
COMMANDS = sorted(
    {line for line in re.findall(r"python (benchmarks/[^`\n]+)", MANUAL) if "FOLDER" not in line}
)

#: How a command starts: the arguments that shrink it, the data that it reads unnamed, and its last words.
TOKEN_RUNS = {
    "auto.py": ("--trials 2 --pairs quadratic:bome:10", None, r"Within 5% in \d of 1"),
    "compiled.py steps": ("--methods soba --rounds 1", None, r"\| mlp \| `soba` \| 16 \| \d"),
    "compiled.py sweep": ("--steps 10", None, r"\| always \| \d"),
    "continual.py": ("--tasks 2", "continual-pmnist", r"\| bome \| \d.*Peak memory"),
    "labels.py scale": ("500", "cleaning-mnist", r"\| 500 \| \d+ \|"),
    "network_tasks.py omniglot": ("--steps 2", "fewshot-omniglot", r"5-way 5-shot: .*test_accuracy 0\.\d"),
    "network_tasks.py lora": ("--steps 1", "reweighting-lm", r"uniform: .*weight_corrupted 0\.3333"),
    "networks.py time": ("--rounds 1 --methods soba", None, r"by hand \d+ ms, ratio"),
    "networks.py memory": ("--methods soba", None, r"by hand \d+ MiB, ratio"),
    "networks.py pack": ("--rounds 1", None, r"times quicker than by hand"),
    "networks.py rows": ("", None, r"1000000 rows.*peak \d+ MiB"),
    "newsgroups.py": ("", "regularization-20news", r"from_functions +\d.*×"),
    "packs.py": ("--rounds 1", "cleaning-mnist", r"\d+% of the sgemm peak"),
    "pruning.py": ("--steps 10", None, r"Within 1% in \d+ of 20"),
    "replay.py": ("--steps 100 --rounds 1", None, r"to replay: \d"),
    "retraining.py": ("--methods bome --configs 1 --cost 5", None, r"Within 1% in 1 of 1"),
    "scale.py": ("--steps 10 --sizes 3 30", None, r"peak MiB +\d+ +\d+"),
    "sweeps.py": ("--steps 10 --rounds 1", None, r"lean / pruned: \d"),
    "startup.py": ("--rounds 1", None, r"\d times"),
    "time_left.py": ("--trials 2 --cost 20", None, r"promised \d"),
    "tracking.py": ("--trials 2", None, r"\d times less"),
    "verdict.py": ("--cases quadratic:bome:10 --trials 2 --copies 2 --verdicts 2", None, r"found 40%"),
    "plain_compare.py": ("--trials 2 --cost 20 --share 1", None, r"\d times as long"),
}


def token_run(command):
    (start,) = (start for start in TOKEN_RUNS if command.startswith(f"benchmarks/{start}"))
    return start


def test_every_documented_benchmark_has_a_token_run():
    assert set(map(token_run, COMMANDS)) == set(TOKEN_RUNS)


@pytest.mark.endurance
@pytest.mark.parametrize("command", COMMANDS)
def test_the_benchmark_prints_its_figures(command, tmp_path, needs_data):
    shrinking, data, ending = TOKEN_RUNS[token_run(command)]
    if "cuda" in command and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if "lora" in command:
        pytest.importorskip("peft", reason="install the `huggingface` extra")
        from huggingface_hub import try_to_load_from_cache

        if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
            pytest.skip("distilgpt2 has not been downloaded")
    for name in TASKS:
        if name == data or name in command:
            needs_data(TASKS[name]())
    script, *arguments = shlex.split(f"{command} {shrinking}")
    result = subprocess.run(
        [sys.executable, CHECKOUT / script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(ending, result.stdout, re.S), result.stdout

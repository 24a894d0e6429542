"""The weights of a language model's sources, after Pan et al. (2024) and Chen, Ma and Zhang (2025)."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import Settings, UsageError, setting
from bisweep.registry import is_built_in
from bisweep.settings import inherited
from bisweep.tasks.base import TASKS, Pack, Scores
from bisweep.tasks.cache import cached, checksum
from bisweep.tasks.display import Display, Shares
from bisweep.tasks.modules.cache import ModuleCache
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.networks import defaults, texts
from bisweep.tasks.networks.common import BuiltInNetwork
from bisweep.tasks.networks.language import HEADS, Adapted, ByteTransformer, start_tokens, tokens_of
from bisweep.tasks.retraining import Retraining

#: The fewest windows that a text must fill, and the characters in each piece of a long text's sample.
FEWEST_WINDOWS, PIECE = 16, 4096
#: Few tokens are longer than this on average, so a sample of so many characters a token fills its windows.
CHARACTERS_PER_TOKEN = 8


@TASKS.register("reweighting-lm")
@dataclass(frozen=True)
class Reweighting(BuiltInNetwork):
    """v weighs sources of text, so that a language model θ trained on their mixture fits a target."""

    revision = 2
    shared_defaults, method_defaults = defaults.REWEIGHTING
    display = Display(views=[Shares("weights", "The weight of each source.", "weight_", "source")])

    sources: str = setting(
        "sci.space,rec.sport.hockey,corrupted", "text or JSONL files, newsgroups or `corrupted`, with commas"
    )
    target: str = setting("sci.space", "a file, or a newsgroup, whose later posts are then used")
    field: str = setting("text", "the key of the text in a JSONL file's records")
    encoding: str = setting("utf-8", "of the files")
    model: str = setting("", "a Hugging Face causal model or its folder; none for a byte-level transformer")
    rank: int = setting(4, "of LoRA, on a Hugging Face model", at_least=1, at_most=1024)
    width: int = setting(32, "of the byte-level transformer", at_least=HEADS, at_most=4096)
    context: int = setting(16, "tokens that are predicted in a window", at_least=1, at_most=8192)
    windows: int = setting(2000, "of each source, and at most of validation 1", at_least=1, at_most=10**6)
    scored_windows: int = setting(256, "at most, of validation 2 and of test", at_least=1, at_most=10**6)
    pretraining: int = setting(
        250, "steps that the byte-level transformer takes first, on equal shares", at_least=0
    )
    # On fewer rows, how far the inner steps lower a source's loss is mostly noise, and that steers BOME.
    step_rows: int = inherited(BuiltInNetwork, "step_rows", 64)
    chunk_rows: int = inherited(BuiltInNetwork, "chunk_rows", 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = [texts.located(name.strip()) for name in self.sources.split(",") if name.strip()]
        target = texts.located(self.target)
        if len(sources) < 2 or sources[0] == texts.CORRUPTED or target == texts.CORRUPTED:
            raise UsageError("name two sources or more; neither the first nor the target can be `corrupted`")
        for source in sources:
            if sources.count(source) + (source == target and texts.is_file(source)) > 1:
                raise UsageError(f"{source} is named twice among the sources and the target")
            if "," in source:
                raise UsageError(f"{source} has a comma in its path, and commas part the sources. Move it.")
        if self.width % HEADS:
            raise UsageError(f"width must be a multiple of {HEADS}, not {self.width}")
        object.__setattr__(self, "sources", ",".join(sources))
        object.__setattr__(self, "target", target)
        if self.model and Path(self.model).expanduser().is_dir():
            object.__setattr__(self, "model", str(Path(self.model).expanduser().resolve()))

    def modules(self) -> tuple[nn.Module, nn.Module]:
        v = nn.ParameterDict({"logits": torch.zeros(len(self.sources.split(",")))})
        if self.model:
            return v, Adapted(self.model, self.rank, self.context)
        return v, ByteTransformer(self.width, self.context)

    def dataset(self, split: str, seed: int) -> Dataset:
        """Windows of tokens as rows. Every source has as many, so v₀ is the uniform mixture."""
        start = start_tokens(self.model)
        if (length := self.context + 1 - len(start)) < 1:
            raise UsageError(f"task.context must be at least {len(start)}, the tokens that start a text")

        def started(windows: Tensor) -> Tensor:
            return torch.cat([start.expand(len(windows), -1), windows.long()], dim=1)

        if split != "train":
            windows = self._tokens(self.target, is_target=True).unfold(0, length, length)
            order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
            held_out = min(self.scored_windows, len(order) // 4)
            test, val2, val1 = order.tensor_split([held_out, 2 * held_out])
            rows = {"val1": val1[: self.windows], "val2": val2, "test": test}[split]
            return TensorDataset(started(windows[rows]))
        sources, drawn = self.sources.split(","), []
        for source in sources:
            tokens = self._tokens(sources[0] if source == texts.CORRUPTED else source, is_target=False)
            if source == texts.CORRUPTED:
                tokens = tokens[torch.randperm(len(tokens))]
            firsts = torch.randint(len(tokens) - self.context, [self.windows])
            drawn.append(tokens.unfold(0, length, 1)[firsts])
        source_of_row = torch.arange(len(sources)).repeat_interleave(self.windows)
        return TensorDataset(started(torch.cat(drawn)), source_of_row)

    def inner(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        weights = len(v["logits"]) * v["logits"].softmax(0)
        return (weights[batch[1]] * self._losses(theta, batch[0])).mean()

    def outer(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return self._losses(theta, batch[0]).mean()

    def predict(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        tokens, start = batch[0][:, -self.context :], start_tokens(self.model).to(batch[0].device)
        if count := len(start):  # a row that has the start tokens keeps them
            has_start = (batch[0][:, :count] == start).all(dim=1, keepdim=True)
            tokens = torch.cat([torch.where(has_start, start, tokens[:, :count]), tokens[:, count:]], dim=1)
        return theta(tokens)

    def learner(self, pack: Pack) -> ModuleLearner:
        return _Pretrained(self, pack) if self.pretraining and not self.model else super().learner(pack)

    def validate(self, learner: ModuleLearner) -> Scores:
        if learner.is_retrained:
            return super().validate(learner)
        names, weights = texts.short_names(self.sources.split(",")), learner.state.v.softmax(1).T
        shares = {f"weight_{name}": weight for name, weight in zip(names, weights, strict=True)}
        return super().validate(learner) | shares

    def retraining(self) -> list[Retraining]:
        passes = max(100 * 24 / (self.windows * len(self.sources.split(","))), 0.25)
        return [Retraining("adam", rate, passes, batch_size=24) for rate in (0.001, 0.003, 0.01)]

    def controls(self) -> dict[str, Settings]:
        return defaults.REWEIGHTING_CONTROLS

    def prepare(self) -> str:
        found = super().prepare()
        self.pack_size(self.configure("bome"), "cpu")  # loads the model, so that a wrong name shows now
        return found

    def fetch(self) -> list[Path]:
        return texts.topic_files()

    def _losses(self, theta: nn.Module, tokens: Tensor) -> Tensor:
        losses = cross_entropy(theta(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1).mean(1)

    def _tokens(self, source: str, is_target: bool) -> Tensor:
        if texts.is_file(source):
            text = texts.read_file(Path(source), self.field, self.encoding)
        else:
            text = texts.read_topic(source, held_out=is_target)
        wanted = max(self.windows + 2 * self.scored_windows, FEWEST_WINDOWS) * (self.context + 1)
        stride = PIECE * max(1, len(text) // (CHARACTERS_PER_TOKEN * wanted))
        tokens = tokens_of("".join(text[at : at + PIECE] for at in range(0, len(text), stride)), self.model)
        if len(tokens) < (fewest := FEWEST_WINDOWS * (self.context + 1)):
            raise UsageError(
                f"{source} is too short: it has {len(tokens)} tokens, and task.context={self.context} "
                f"needs {fewest}"
            )
        return tokens


class _Pretrained(ModuleLearner):
    """Starts θ from some training on equal shares.

    Until a model has learned more than how common each byte is, shuffled text teaches it as well as any, and
    a short run would give that the most weight.
    """

    def _starting_point(self) -> tuple[Tensor, Tensor]:
        v, theta = super()._starting_point()
        return v, _pretrained(self.cache).to(theta)


@lru_cache(maxsize=1)
def _pretrained(cache: ModuleCache) -> Tensor:
    task = cast(Reweighting, cache.task)
    rows = [tensor.cpu() for tensor in cache.reader.dataset("train").tensors]

    def pretrain() -> Tensor:
        recipe = Retraining("adam", 0.02, task.pretraining * 24 / len(rows[0]), batch_size=24)
        learner = ModuleLearner(task, Pack([recipe], cache.seed, cache.device))
        return learner.retrained(recipe).state.theta[0].cpu()

    settings = f"{task.width}-{task.pretraining}-{task.precision}"
    name = f"reweighting-start-{checksum(*rows)}-{settings}-{cache.seed}"
    # A subclass may have changed what the name does not hold.
    return cached(name, pretrain) if is_built_in(type(task)) else pretrain()

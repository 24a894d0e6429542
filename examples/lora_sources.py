"""bisweep run lora-sources scalebio --steps 30 --plugin examples/lora_sources.py"""

import random
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import ClassVar

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from bisweep.tasks import TASKS, ModuleTask, Retraining

MODEL = "distilbert/distilgpt2"
SPLITS = {"train": slice(256), "val1": slice(256, 384), "val2": slice(384, 416), "test": slice(416, 480)}


@TASKS.register("lora-sources")
@dataclass(frozen=True)
class LoraSources(ModuleTask):
    """Weigh two sources for fine-tuning: sentences of Python's manual, and others with shuffled words."""

    shared_defaults: ClassVar = {"inner_lr": 0.3, "theta_lr": 0.3, "outer_lr": 1.0, "batch_size": 8}

    def retraining(self) -> list[Retraining]:
        return [Retraining("adam", lr=0.003, passes=0.5, batch_size=8)]

    def modules(self) -> tuple[nn.Module, nn.Module]:
        lora = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
        return nn.ParameterDict({"logits": torch.zeros(2)}), model

    def dataset(self, split: str, seed: int) -> list[dict]:
        sentences = {" ".join(part.split()) for text in topics.values() for part in text.split(". ")}
        chosen = random.Random(0).sample(sorted(line for line in sentences if len(line) > 60), 480)
        tokenizer, items = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>"), []
        for row, words in enumerate(map(str.split, chosen[SPLITS[split]])):
            if source := row % 2 * (split == "train"):
                random.shuffle(words)
            tokens = tokenizer(" ".join(words), max_length=16, padding="max_length", truncation=True)
            items.append({name: torch.tensor(ids) for name, ids in tokens.items()} | {"source": source})
        return items

    def losses(self, theta: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        logits = theta(input_ids=tokens, attention_mask=mask).logits[:, :-1]
        losses = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return (losses.view(len(tokens), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)

    def inner(self, v: nn.ParameterDict, theta: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return (2 * v["logits"].softmax(0)[batch["source"]] * self.losses(theta, batch)).mean()

    def outer(self, v: nn.ParameterDict, theta: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return self.losses(theta, batch).mean()

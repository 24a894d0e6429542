"""The language models of `reweighting-lm`. Each maps tokens `[rows, length]` to the next tokens' logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from bisweep.errors import UsageError

BYTES, HEADS, LAYERS = 256, 2, 2


class ByteTransformer(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTES, width)
        self.places = nn.Parameter(torch.randn(context, width) / 2)
        self.layers = nn.Sequential(*(_Layer(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.bytes(tokens) + self.places[: tokens.shape[1]]))


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.asks = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.answer = nn.Linear(width, width, bias=False)
        self.up = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * width))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.asks(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.answer(attended.transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(x)))


class Adapted(nn.Module):
    """A frozen Hugging Face causal model, with LoRA on the linear layers of its blocks."""

    def __init__(self, name: str, rank: int, context: int) -> None:
        super().__init__()
        with _loading(name):
            from peft import LoraConfig, get_peft_model
            from transformers import AutoModelForCausalLM
            from transformers.pytorch_utils import Conv1D

            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if context > (most := getattr(model.config, "max_position_embeddings", context)):
            raise UsageError(f"task.context is {context}, but {name} takes at most {most} tokens")
        transposed = any(isinstance(layer, Conv1D) for layer in model.modules())
        lora = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=transposed)
        self.model = get_peft_model(model, lora)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def tokens_of(text: str, model: str) -> Tensor:
    """By the model's own tokenizer; with no model, the bytes of UTF-8."""
    if not model:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return torch.tensor(_tokenizer(model)(text, add_special_tokens=False, verbose=False)["input_ids"])


@lru_cache(maxsize=1)
def _tokenizer(name: str) -> Any:
    with _loading(name):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(f"task.model needs `pip install 'bisweep[huggingface]'`: {error}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {name!r} as a causal language model: {error}") from None

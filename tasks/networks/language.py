"""The language models of `reweighting-lm`. Each maps tokens `[rows, length]` to the next tokens' logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from bisweep.errors import UsageError

BYTES, HEADS, LAYERS = 256, 2, 2
SAMPLE = "a text"
MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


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

            model = _cached_first(partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32))
        if context > (most := getattr(model.config, "max_position_embeddings", context)):
            raise UsageError(f"task.context is {context}, but {name} takes at most {most} tokens")
        if _looks_ahead(model, min(most, 4)):
            raise UsageError(
                f"{name} is not a causal language model: it sees the tokens that it should predict, as a "
                "masked model such as BERT does"
            )
        lora = LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules="all-linear",
            # Mamba's kernels read this layer's weight themselves, so peft refuses to adapt it.
            exclude_modules=["out_proj"] if model.config.model_type in MAMBAS else None,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        )
        self.model = get_peft_model(model, lora)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def tokens_of(text: str, model: str) -> Tensor:
    """The text's tokens, by the model's own tokenizer; with no model, its bytes in UTF-8."""
    if not model:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return torch.tensor(_tokenizer(model)(text, add_special_tokens=False, verbose=False)["input_ids"])


@lru_cache(maxsize=1)
def start_tokens(model: str) -> Tensor:
    """What the model's tokenizer puts before every text, such as BOS. Some models are lost without it."""
    if not model:
        return torch.zeros(0, dtype=torch.long)
    plain, whole = (
        _tokenizer(model)(SAMPLE, add_special_tokens=added)["input_ids"] for added in (False, True)
    )
    first = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), 0)
    return torch.tensor(whole[:first], dtype=torch.long)


@torch.no_grad()
def _looks_ahead(model: Any, length: int) -> bool:
    """Whether a change of the last token changes the logits before it."""
    tokens = torch.arange(5, 5 + length)[None]
    first, second = (
        model(input_ids=given, use_cache=False).logits[0, :-1]
        for given in (tokens, tokens + (tokens == tokens.max()))
    )
    return bool((first - second).norm() > 1e-5 * first.norm())


@lru_cache(maxsize=1)
def _tokenizer(name: str) -> Any:
    with _loading(name):
        from transformers import AutoTokenizer

        def load(**options: Any) -> Any:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
            # Where its files are missing, transformers makes a tokenizer that knows no word.
            if set(tokenizer(SAMPLE)["input_ids"]) <= set(tokenizer.all_special_ids):
                raise OSError("it has no tokenizer. Save that in the same folder, with `save_pretrained`.")
            return tokenizer

        return _cached_first(load)


def _cached_first(load: Callable[..., Any]) -> Any:
    """Loads without asking the hub if that can be done, since a compute node may have no internet."""
    with suppress(OSError, ValueError):
        return load(local_files_only=True)
    return load()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(f"task.model needs `pip install 'bisweep[huggingface]'`: {error}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {name!r} as a causal language model: {error}") from None

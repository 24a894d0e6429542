"""Numbers and lists, as a sentence or a table gives them."""

from collections.abc import Sequence

MOST_NAMES = 8


def digits(value: float, count: int) -> str:
    """A number to so many significant digits, with a true minus sign."""
    if 10 ** (count - 1) <= abs(value) < 1e7:
        return f"{value:.0f}".replace("-", "−")
    return (f"{value:#.{count}g}" if value else "0").removesuffix(".").replace("-", "−")


def joined(texts: Sequence[str], most: int | None = MOST_NAMES) -> str:
    """The texts as "a, b and c". Those past the `most` are only counted."""
    if most and len(texts) > most:
        texts = [*texts[: most - 1], f"{len(texts) - most + 1} others"]
    return " and ".join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))


def is_or_are(some: Sequence[object]) -> str:
    return "is" if len(some) == 1 else "are"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    minutes = round(seconds) // 60
    return f"{minutes // 60}:{minutes % 60:02}:{round(seconds) % 60:02}"

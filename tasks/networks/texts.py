"""The texts of `reweighting-lm`: a user's own files, or topics of 20 Newsgroups."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.tasks.cache import cache_path, cached
from bisweep.tasks.downloads import newsgroups

#: The planted source.
CORRUPTED = "corrupted"
TOPICS = """alt.atheism comp.graphics comp.os.ms-windows.misc comp.sys.ibm.pc.hardware comp.sys.mac.hardware
comp.windows.x misc.forsale rec.autos rec.motorcycles rec.sport.baseball rec.sport.hockey sci.crypt
sci.electronics sci.med sci.space soc.religion.christian talk.politics.guns talk.politics.mideast
talk.politics.misc talk.religion.misc""".split()  # noqa: SIM905
JSON_LINES = (".jsonl", ".ndjson", ".json")
MOST_BYTES = 2**30


def is_file(source: str) -> bool:
    return source not in (CORRUPTED, *TOPICS)


def located(source: str) -> str:
    """A file's whole path, since a worker has another working folder."""
    return str(Path(source).expanduser().resolve()) if is_file(source) else source


def short_names(sources: Sequence[str]) -> list[str]:
    """Distinct, and in characters that MLflow takes for a metric."""
    names = [re.sub(r"[^\w.-]", "_", Path(source).name)[-100:] for source in sources]
    alike = len({name.casefold() for name in names}) < len(names)
    return [f"{place}_{name}" if alike else name for place, name in enumerate(names, 1)]


def read_file(path: Path, field: str, encoding: str) -> str:
    """The whole of a text file, or the `field` of each line of a JSONL file with blank lines between."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is 1 GiB. Give a sample of it.")
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise UsageError(f"task.encoding is {encoding!r}, which is no text encoding") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(
            f"{path} is not text in {encoding}. Save it as UTF-8, or name its encoding, as in "
            "--set task.encoding=utf-16 or cp1252."
        )
    if path.suffix.lower() in JSON_LINES:
        text = "\n\n".join(_records(path, text, field))
    if not (text := unicodedata.normalize("NFC", text).strip()):
        raise UsageError(f"{path} is empty")
    return text


def _records(path: Path, text: str, field: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise UsageError(
                f"line {number} of {path} is not JSON. Put one whole record on each line."
            ) from None
        if not isinstance(record, dict):
            raise UsageError(f"line {number} of {path} is no JSON object. Put one record on each line.")
        if field not in record:
            raise UsageError(
                f"line {number} of {path} has no {field!r}. It has: {', '.join(record)[:200]}. "
                "Name the field with task.field."
            )
        if not isinstance(record[field], str):
            raise UsageError(
                f"line {number} of {path} has {json.dumps(record[field])[:40]} under {field!r}, and not text"
            )
        # JSON can hold half of a character, as when a scraper has cut an emoji in two.
        yield record[field].encode(errors="replace").decode()


def read_topic(topic: str, held_out: bool) -> str:
    """The bodies of a group's posts, from the official training set or else from the later posts."""
    subset = "test" if held_out else "train"
    return cached(f"20news-texts-{subset}", lambda: _topics(subset))[topic]


def topic_files() -> list[Path]:
    return [path for subset in ("train", "test") if (path := cache_path(f"20news-texts-{subset}")).exists()]


def _topics(subset: str) -> dict[str, str]:
    from sklearn.datasets import fetch_20newsgroups

    posts = newsgroups(fetch_20newsgroups, subset=subset, remove=("headers", "footers", "quotes"))
    bodies: dict[str, list[str]] = {topic: [] for topic in TOPICS}
    for body, index in zip(posts.data, posts.target, strict=True):
        bodies[posts.target_names[index]].append(" ".join(body.split()))
    return {topic: "\n".join(filter(None, texts)) for topic, texts in bodies.items()}

"""Names for a report's files, safe in a shell, in LaTeX and on a file system that ignores case."""

import re
from collections.abc import Iterable
from itertools import count

from bisweep.orchestrator.analysis.task_results import TaskResults


def stems(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """Return a different stem for each name."""
    found, used = {}, set(taken)
    for name in dict.fromkeys(names):
        plain = re.sub(r"[^a-z0-9_.]+", "-", name.lower())[:60].strip("-._") or "method"
        numbered = (f"{plain}-{number}" if number > 1 else plain for number in count(1))
        found[name] = next(stem for stem in numbered if stem not in used)
        used.add(found[name])
    return found


def file_stem(task: TaskResults, name: str) -> str:
    """Return the stem for a winner or another name, which differs from that of every other winner."""
    return stems([*(winner.name for winner in task.winners), name])[name]

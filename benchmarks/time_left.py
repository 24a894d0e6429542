"""The time left that a command promises, against the time that its training then takes.

python benchmarks/time_left.py compare cleaning-digits --methods bome,itd,soba --searches 4
"""

import io
import logging
import re
import statistics
import sys
import tempfile
from contextlib import redirect_stdout

from bisweep.log import progress
from bisweep.orchestrator.cli.parser import main


class Promises(logging.Handler):
    """Notes when each promise was made, and of how many seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[float, int]] = []
        self.ended = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.ended = record.created
        if found := re.search(r"about (\d+):(\d+):(\d+) left", record.getMessage()):
            hours, minutes, seconds = map(int, found.groups())
            self.made.append((record.created, 3600 * hours + 60 * minutes + seconds))


if __name__ == "__main__":
    progress.addHandler(promises := Promises())
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        if status := main([*sys.argv[1:], "--out", out]):
            sys.exit(status)
    # In the last tenth, a few seconds make a large ratio.
    span = promises.ended - promises.made[0][0]
    ratios = [left / actual for at, left in promises.made if (actual := promises.ended - at) > span / 10]
    print(
        f"Over {span:.0f} s it promised {min(ratios):.2f} to {max(ratios):.2f} times what was left, "
        f"with a median of {statistics.median(ratios):.2f}; "
        f"{sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)} were within a factor of two."
    )

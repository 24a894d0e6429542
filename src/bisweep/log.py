"""The logger `bisweep`, through which all messages go. By default they reach standard error."""

import logging
import sys
import time

#: Between two lines of progress.
PROGRESS_SECONDS = 20.0

logger = logging.getLogger("bisweep")
#: Its records come every second or two, and have the `share` of the work that is done.
progress = logging.getLogger("bisweep.progress")


class StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, with progress thinned to a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._next_progress = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "share"):
            if record.share is None or time.monotonic() < self._next_progress:
                return
            self._next_progress = time.monotonic() + PROGRESS_SECONDS
        elif record.levelno == logging.INFO:  # progress need not follow hard on other news
            self._next_progress = max(self._next_progress, time.monotonic() + PROGRESS_SECONDS / 2)
        print(self.format(record), file=sys.stderr)

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def note(text: str) -> None:
    """Tell the user of something that is no error, and no reason to doubt a result."""
    logger.info("note: %s", text)


logger.addHandler(StandardError())
logger.setLevel(logging.INFO)
logger.propagate = False

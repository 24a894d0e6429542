"""Words a run's failure: an exception, a stall, or the death of its process."""

import re
import traceback
from typing import Any

from bisweep.errors import UsageError
from bisweep.orchestrator.codehash.reach import is_users_file
from bisweep.watchdog import LAST_WORDS, Stalled

#: What ends a run, but must not end the program that trains it.
RUN_ERRORS = (Exception, SystemExit, Stalled)


def failure(reason: str, error: str) -> dict[str, Any]:
    """The changes that mark a run as failed."""
    return {"status": "failed", "stop_reason": reason, "error": error}


def from_exception(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UsageError):
        return failure(str(error), str(error))
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno, frame.name) for frame in reversed(frames)]
    if isinstance(error, Stalled):
        reason = f"{error}{_place(places)}"
    elif isinstance(error, SystemExit):
        reason = f"it called sys.exit({error.code!r}){_place(places)}"
    else:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    return failure(reason, "".join(traceback.format_exception(error)))


def from_last_output(output: str) -> dict[str, Any] | None:
    """The failure that `faulthandler` or the watchdog reported as a worker died; None if neither did."""
    found = re.search(
        rf"^(?:Fatal Python error: (.*)|{LAST_WORDS} (.*)|Timeout \(.*\)!)$", output, re.MULTILINE
    )
    if not found:
        return None
    trace = output[found.start() :].partition("\nExtension modules:")[0].strip()
    reason = f"its worker crashed ({found[1]})" if found[1] else found[2] or "it hung in native code"
    return failure(reason + _place(re.findall(r'File "(.*)", line (\d+) in (.*)', trace)), trace)


def found_gpu_taken(changes: dict[str, Any]) -> bool:
    """Whether a process could not even open the GPU: it is in exclusive mode, or others have filled it."""
    return bool(re.search("CUDA error: .*(busy or unavailable|out of memory)", changes["error"]))


def _place(innermost_first: list[tuple[str, Any, str]]) -> str:
    """The last line of the user's own code, as a clause."""
    own = (place for place in innermost_first if is_users_file(place[0]) and place[2] != "<module>")
    return next((f", in {name} at {file}:{line}" for file, line, name in own if file[0] != "<"), "")

"""Whether a plan may continue a stored one: only by adding grid points, methods, trials or seeds."""

from typing import Any

_MUST_MATCH = {
    "task": "the task",
    "criterion": "the criterion",
    "budget": "the budget (--steps or --cost)",
    "search": "--search",
    "prune": "--prune",
    "by": "--by",
}


def differences(stored: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    """Both are `Plan.written()`."""
    found = [
        _change(words, stored[key], asked[key])
        for key, words in _MUST_MATCH.items()
        if stored[key] != asked[key]
    ]
    if stored["task"] != asked["task"]:
        return found[:1]
    for name, was in stored["task_settings"].items():
        if (now := asked["task_settings"].get(name)) != was:
            found.append(_change(f"task.{name}", was, now))
    if stored["task_code"] != asked["task_code"]:
        found.append("the code that defines the task has changed")
    if asked["seeds"] < stored["seeds"]:
        found.append(_change("--seeds", stored["seeds"], asked["seeds"]))

    if stored["controls"] and not asked["controls"]:
        found.append("it has controls, which --no-controls would leave half done")

    # A sample of a wider grid is another sample, not an addition.
    may_widen = stored["search"] == "grid" and asked["trials"] is None
    for name, was in stored["groups"].items():
        if name not in asked["groups"]:
            found.append(f"{name} was among the methods, and is now left out")
        else:
            found += _group_differences(name, was, asked["groups"][name], may_widen)
    return found


def _group_differences(
    name: str, stored: dict[str, Any], asked: dict[str, Any], may_widen: bool
) -> list[str]:
    found = []
    for setting, was in stored["axes"].items():
        now = asked["axes"].get(setting)
        if was != now and not (may_widen and _is_widened(was, now)):
            found.append(_change(f"{name}'s {setting}", was, now))
    if not found and asked["trials"] < stored["trials"]:
        found.append(_change(f"{name}'s number of trials", stored["trials"], asked["trials"]))
    if stored["code"] != asked["code"]:
        found.append(f"the code that defines {stored['method']} has changed")
    return found


def _is_widened(was: Any, now: Any) -> bool:
    if isinstance(was, dict) and isinstance(now, dict):
        return was["of"] == now["of"] and _is_widened(was["times"], now["times"])
    return isinstance(was, list) and isinstance(now, list) and set(was) <= set(now)


def _change(what: str, was: Any, now: Any) -> str:
    return f"{what} was {was}, and is now {now}"

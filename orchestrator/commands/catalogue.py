"""What `bisweep list` shows."""

from typing import Any

from bisweep.methods import Settings
from bisweep.search_spaces.loader import built_in_spaces, load_space
from bisweep.tasks import TASKS


def catalogue() -> dict[str, list[dict[str, Any]]]:
    methods = {name: kind for task in TASKS.values() for name, kind in task.methods().items()}
    spaces = [
        (name, load_space(task, space)) for name, task in TASKS.items() for space in built_in_spaces(task)
    ]
    return {
        "tasks": [
            _described(name, task) | {"criterion": task.criterion} for name, task in sorted(TASKS.items())
        ],
        "methods": [
            _described(name, kind)
            | {"tasks": sorted(key for key, task in TASKS.items() if name in task.methods())}
            for name, kind in sorted(methods.items())
        ],
        "spaces": [
            {
                "name": space.name,
                "task": task,
                "description": space.description,
                "methods": list(space.methods),
                "steps": space.steps,
                "seeds": space.seeds,
            }
            for task, space in sorted(spaces, key=lambda pair: (pair[0], pair[1].name))
        ],
    }


def _described(name: str, kind: type[Settings]) -> dict[str, Any]:
    settings = {
        spec.name: {
            "type": spec.kind.__name__,
            "default": spec.default,
            "description": spec.doc,
            **spec.bounds,
        }
        | ({"choices": list(spec.choices)} if spec.choices else {})
        for spec in kind.specs().values()
    }
    return {"name": name, "description": kind.summary(), "settings": settings}

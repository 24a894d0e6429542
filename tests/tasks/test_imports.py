import ast
from graphlib import TopologicalSorter
from pathlib import Path

from bisweep import tasks


def test_no_file_of_tasks_imports_itself_by_way_of_others():
    """Imports within functions, and those for type checking, count too."""
    root = Path(tasks.__file__).parent
    files = {
        ".".join(("bisweep.tasks", *x.relative_to(root).with_suffix("").parts)): x for x in root.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else []:
                yield name if (name := f"{node.module}.{alias.name}") in files else node.module

    graph = {name: set(imported(file)) & files.keys() for name, file in files.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)

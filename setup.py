"""Says where the packages lie. All else is in pyproject.toml.

They all go under `bisweep`, so that a user's own tasks.py or methods.py cannot shadow one. The links in
src/bisweep say the same to editors and mypy.
"""

import sys

from setuptools import setup

FOLDERS = ("labels", "methods", "orchestrator", "search_spaces", "tasks")

if "editable_wheel" in sys.argv:
    # This puts src on the path. For any other layout setuptools installs an import hook, which loses to a
    # folder named bisweep, such as this checkout seen from its parent.
    setup(package_dir={"": "src"}, packages=["bisweep"])
else:
    setup(package_dir={"bisweep": "src/bisweep"} | {f"bisweep.{name}": name for name in FOLDERS})

"""The grids, as TOML files in a folder per task or family of tasks, their loader, and the space `auto`."""

from bisweep.search_spaces.loader import load_space as load_space

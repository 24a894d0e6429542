"""The manual's commands are valid today, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from bisweep.orchestrator.cli.handlers import sweep_options
from bisweep.orchestrator.cli.parser import parser
from bisweep.orchestrator.commands.compare import plan_comparison
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.search_spaces.shortlist import SHORTLISTS
from bisweep.tasks import TASKS

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


COMMANDS = [
    line
    for block in blocks("sh")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("bisweep ")
]


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_parses_and_each_sweep_makes_a_plan(line):
    arguments = parser().parse_args(shlex.split(line, comments=True)[1:])
    assert arguments.command == line.split()[1]
    if arguments.command in ("sweep", "compare") and not arguments.plugins and ".toml" not in line:
        options = Options(**sweep_options(arguments))
        plans = plan_comparison(arguments.task, options)[1].values() if arguments.command == "compare" else ()
        assert all(plan.spaces for plan in plans or [make_plan(arguments.task, options)])


def test_the_example_space_loads(tmp_path):
    (tmp_path / "space.toml").write_text(blocks("toml", [CHECKOUT / "docs/search-spaces.md"])[0])
    plan = make_plan("cleaning-digits", Options(space=tmp_path / "space.toml"))
    assert (plan.spec.search, list(plan.spaces), plan.task.noise) == ("tpe", ["bome", "itd"], 0.2)


#: Runs each command as it is written, on a token budget. The browser tests run `ui`, which never returns.
BRIEFLY = """set -e
bisweep() {
  case "$*" in
    ui*) return ;;
    *continual-*) set -- "$@" --set task.tasks=2 --set task.validation_tasks=1 ;;&
    sweep*20news* | sweep\\ cleaning-mnist*) set -- "$@" --no-controls ;;&
    run\\ continual-* | leaderboard*) ;;
    run*) set -- "$@" --steps 3 ;;
    compare*) set -- "$@" --searches 2 ;;&
    sweep*--cost* | compare*) set -- "$@" --cost 20 --trials 2 --seeds 1 --workers 1 ;;
    sweep*) set -- "$@" --steps 3 --trials 2 --seeds 1 --workers 1 ;;
  esac
  printf '%q ' "$PWD" "$@" >&$ASK; echo >&$ASK; read -r; cat "$PRINTED"
}
export -f bisweep  # for scripts/reproduce
python() {
  case "$1" in
    benchmarks/*) ;;  # test_benchmarks.py runs them
    *) command python "$@" ;;
  esac
}
"""


def run_shell(code, folder, environment, command):
    """The shell hands its `bisweep` commands to this process, which has torch, Ray and MLflow at hand."""
    asked, ask = os.pipe()
    printed = folder / ".printed"
    environment = environment | {"ASK": str(ask), "PRINTED": str(printed)}
    streams = {"stdin": subprocess.PIPE, "pass_fds": [ask], "bufsize": 0}
    with subprocess.Popen(["bash", "-c", BRIEFLY + code], cwd=folder, env=environment, **streams) as shell:
        os.close(ask)
        with os.fdopen(asked) as requests:
            for where, *arguments in map(shlex.split, requests):
                with chdir(where):
                    printed.write_text(command(*arguments).stdout)
                shell.stdin.write(b"\n")
    return shell.returncode


DATA_NEEDED = {
    "continual.md": "continual-pmnist",
    "regularization.md": "regularization-20news",
    "results.md": "cleaning-mnist",
}
#: Their commands are those of tests/cluster, test_benchmarks.py and scripts/test.
RUN_ELSEWHERE = {"README.md", "cluster.md", "slurm.md", "performance.md", "contributing.md"}
#: And those of tests/tasks/networks.
RUN_ELSEWHERE |= {"networks.md", "text-mixtures.md"}
#: One trains eight methods on MNIST, and the other reports on 27.
MARKS = dict.fromkeys(["results.md", "leaderboard.md"], pytest.mark.endurance)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, pytest.mark.slow))
        for page in PAGES
        if page.name not in RUN_ELSEWHERE and "```" in page.read_text()
    ],
)
def test_the_examples_run_in_order(page, tmp_path, needs_data, command, trained, unrendered, request):
    if page.name in DATA_NEEDED:
        needs_data(TASKS[DATA_NEEDED[page.name]]())
    for folder in ("examples", "scripts"):
        (tmp_path / folder).symlink_to(CHECKOUT / folder)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in re.findall("```(sh|python)\n(.*?)```", page.read_text(), re.S):
        if language == "sh":
            assert run_shell(code, tmp_path, environment, command) == 0, code
            continue
        if "from ray import" in code:
            request.getfixturevalue("shared_ray")
        (script := tmp_path / "example.py").write_text(code)
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_to_files(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
    targets = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]+)', prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


DATA_SETS = ["mnist", "fashion", "20news"]
EXPERIMENTS = ["toys", *DATA_SETS, *(f"{name}-newer" for name in DATA_SETS), "pmnist", "cifar100"]


@pytest.mark.parametrize("budget", ["paper", "two-cores"])
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_each_sweep_of_the_reproduction_makes_a_plan_and_has_its_own_report(experiment, budget):
    echoing = 'bisweep() { echo "$@"; }; export -f bisweep; "$@"'
    command = ["bash", "-c", echoing, "-", CHECKOUT / "scripts/reproduce", experiment, budget]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    calls = [parser().parse_args(line.split()) for line in lines]
    sweeps, reports = calls[::2], calls[1::2]
    assert [Path(sweep.out) for sweep in sweeps] == [
        folder for report in reports for folder in report.folders
    ]
    assert len({sweep.out for sweep in sweeps}) == len(sweeps) > 0
    for sweep in sweeps:
        assert make_plan(sweep.task, Options(**sweep_options(sweep))).spaces


@pytest.mark.slow
def test_the_leaderboards_tables_are_those_of_the_stored_results(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "docs")
    tables = runpy.run_path(str(CHECKOUT / "docs/leaderboard_tables.py"))
    page, board = tables["PAGE"].read_text(), tables["load"](tmp_path)
    assert "\n| **" in page and tables["filled"](page, board) == page
    assert tables["leaders"](board) == SHORTLISTS

"""The views that bisweep prepares in MLflow's UI: the winners, the searches' best, and each method's trials.

None groups runs, since MLflow counts and averages only those that it has loaded. Nor is any run added: a
method's place in the verdict is noted on one of its own runs.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.tracking.records import logarithm_name, metric_name
from bisweep.orchestrator.tracking.store import Store
from bisweep.search_spaces.axes import is_varied

View = dict[str, Any]
RANK, NOTE = "verdict_rank", "bisweep.verdict"
#: Okabe and Ito's. MLflow's own choice may give two winners the same colour.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#f0e442")


class Entry(NamedTuple):
    """A method in the verdict, or a control, which has no rank. `key` is that of the run to stand for it."""

    key: str
    score: float
    rank: int | None
    note: str


def prepare(store: Store, entries: Sequence[Entry], measure: str, curve: str) -> tuple[str, dict[str, View]]:
    """Note the verdict on its runs and save the views. Returns the experiment's id, and the views by key."""
    client, experiment = store.open()
    measure, hidden, views = metric_name(measure), dict[str, bool](), {}
    for run in store.runs(client, experiment, f"tags.`{NOTE}` != ''"):
        if all(run.data.tags["bisweep.key"] != entry.key for entry in entries):
            client.delete_tag(run.info.run_id, NOTE)
    for entry, colour in zip(entries, cycle(COLOURS)):
        for run in store.runs(client, experiment, f"tags.`bisweep.key` = '{entry.key}'"):
            for name, value in ((f"mean_{measure}", entry.score), (RANK, entry.rank)):
                if value is not None and value != run.data.metrics.get(name):
                    client.log_metric(run.info.run_id, name, value)
            client.set_tag(run.info.run_id, NOTE, entry.note)
            client.set_tag(run.info.run_id, "mlflow.runColor", colour if entry.rank else "#999999")
            hidden |= {} if entry.rank else {run.info.run_id: False}
    for number, (name, view) in enumerate(_views(store.spec, measure, metric_name(curve))):
        views[key := f"bisweep-{number}"] = view | {"runsVisibilityMap": hidden}
        # As the UI's menu of views keeps one. It lists the newest first.
        saved = {"name": name, "createdAt": -number, "state": json.dumps(view)}
        client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{key}", json.dumps(saved))
    return experiment, views


def _views(spec: SweepSpec, measure: str, curve: str) -> Iterator[tuple[str, View]]:
    criterion, ascending = metric_name(spec.criterion.name), not spec.criterion.maximise
    cost = "seconds" if spec.budget and spec.budget.is_timed else "oracle_cost"
    x_axis = {"xAxisKey": "metric" if spec.budget else "step", "selectedXAxisMetricKey": cost}
    curves = {"type": "LINE", "metricKey": curve, "scaleType": "log" if ascending else "linear"}
    curves["displayName"] = curve + (" of the method's own θ" if spec.criterion.retrained else "")

    def view(wanted: str, order: str, ascending: bool, others: list[str], chart: dict[str, Any]) -> View:
        """The runs that are `wanted`, in the order of one metric, with other columns and a second chart."""
        name, columns = "attributes.`Run Name`", [f"metrics.`{order}`", *others]
        return {
            "searchFilter": wanted,
            "orderByKey": columns[0],
            "orderByAsc": ascending,
            "selectedColumns": columns,
            "columnOrder": [name, *columns],
            "columnWidths": {name: 220} | {column: 8 * len(column) - 30 for column in columns} | {note: 380},
            "globalLineChartConfig": x_axis | {"lineSmoothness": 0},
            "isAccordionReordered": True,
            "compareRunSections": [{"uuid": "bisweep", "name": "bisweep", "display": True, "columns": 1}],
            "compareRunCharts": [
                {"uuid": str(place), "metricSectionId": "bisweep", "useGlobalXaxisKey": True, **card}
                for place, card in enumerate([curves | {"lineSmoothness": 0}, chart])
            ],
        }

    note, mean, search = f"tags.`{NOTE}`", f"mean_{measure}", "tags.`bisweep.search`"
    columns = [f"metrics.`{mean}`", note, "attributes.`Models`"]
    yield "Winners", view(f"{note} != ''", RANK, True, columns, {"type": "BAR", "metricKey": mean})
    finished, current = "tags.`bisweep.status` = 'finished'", " and tags.`bisweep.superseded` = 'false'"
    if spec.is_repeated and spec.seeds:
        wanted = f"tags.`bisweep.role` = 'final' and {search} != 'none' and {finished}{current}"
        bars = {"type": "BAR", "metricKey": measure}
        yield "Best of each search", view(wanted, measure, ascending, [f"metrics.`{criterion}`"], bars)
    for name, group in spec.groups.items():
        varied = [setting for setting, axis in group.axes.items() if is_varied(axis)]
        # Runs from before the second protocol have no logarithms.
        axes = [(spec.protocol > 1 and logarithm_name(setting, group)) or setting for setting in varied]
        pattern = re.sub(r"""['"\\%]""", "_", name)  # a filter has no way to escape these
        wanted = f"tags.`bisweep.group` LIKE '{pattern}' and tags.`bisweep.role` = 'search' and {finished}"
        wanted += current if group.edition else ""  # the oldest runs lack that tag
        columns = [f"params.`{setting}`" for setting in varied]
        lines = {
            "type": "PARALLEL",
            "selectedParams": axes,
            "selectedMetrics": [criterion],
            "showAllRuns": True,
        }
        yield f"Trials of {name}", view(wanted, criterion, ascending, columns, lines)

import pytest

from .sweeps import assert_tracked_once


@pytest.mark.endurance
def test_2000_configurations_are_tracked_and_selection_sees_them_all(make_sweep, tmp_path):
    # In five steps, the longest stride comes nearest: the winner is among the last runs to be made.
    space = tmp_path / "space.toml"
    space.write_text(
        'format = 1\nmethods = ["bome"]\n[shared]\ntheta_lr = { low = 0.0001, high = 0.01, points = 2000 }'
    )
    sweep = make_sweep("toy-coreset", "--space", space, "--search", "grid", "--steps", 5, "--seeds", 1)
    summary = sweep.start().finish()

    assert [trial["status"] for trial in summary["trials"]] == ["finished"] * 2000
    best = min(summary["trials"], key=lambda trial: trial["metrics"]["distance"])
    assert summary["winners"]["bome"]["settings"] == best["settings"]
    assert_tracked_once(sweep)
    searched = [run for run in sweep.tracked() if run.data.tags["bisweep.role"] == "search"]
    oldest_first = sorted(searched, key=lambda run: run.info.start_time)
    (place,) = (index for index, run in enumerate(oldest_first) if run.data.tags["bisweep.winner"] == "true")
    assert place >= 1000  # selection reads the oldest first, a thousand to a page

from bisweep.orchestrator import Results, sweep


def run(outer_lr, seeds):
    settings = {"outer_lr": outer_lr, "momentum": 0, "eta": 0.5}
    asked = {"methods": ["bome"], "space": "quick", "steps": 10, "controls": False, "out": "out"}
    return sweep("cleaning-digits", settings=settings, seeds=seeds, **asked)


def test_each_winner_that_saw_test_is_counted_and_kept(trained):
    assert run([1], seeds=0)["test_openings"] == {"bome": 0}
    first = run([1, 10], seeds=1)
    assert first["test_openings"] == {"bome": 1}
    assert not any("test has been opened" in warning for warning in first["warnings"])

    assert run([1, 10, 100], seeds=0)["test_openings"] == {"bome": 1}

    second = run([1, 10, 100, 300], seeds=1)
    assert second["winners"]["bome"]["settings"]["outer_lr"] == 300
    assert second["test_openings"] == {"bome": 2}
    assert any("test has been opened 2 times for bome" in warning for warning in second["warnings"])
    ((earlier,),) = Results("out").earlier_winners("bome")
    assert (earlier.settings["outer_lr"], earlier.test) == (10, first["winners"]["bome"]["seeds"][0]["test"])

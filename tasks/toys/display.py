"""The toys' scores, and the BOME paper's figures 3 and 4."""

from bisweep.tasks.display import Curves, Display, Paths, Score

_GAPS = {
    "f_distance": "|f − f*|",
    "g_distance": "|g − g*|",
    "theta_distance": "‖θ − θ*‖",
    "v_distance": "‖v − v*‖",
}

DISPLAY = Display(
    scores={
        "distance": Score("distance", False, floor=1e-12),
        **{name: Score(label, False, floor=1e-16, of_split=False) for name, label in _GAPS.items()},
    },
    views=[
        Paths(
            "coreset_paths",
            "The path of θ over the points' convex hull. The optimum is the hull's point nearest the target.",
            {"θ": ("theta_0", "theta_1"), "θ̂, the inner estimate": ("theta_hat_0", "theta_hat_1")},
            axis_labels=("θ₁", "θ₂"),
            region="hull",
            landmarks=("points", "target", "optimum"),
            limits=(-3.6, 4.2, -2.6, 4.4),
        ),
        Curves("distances", "How far f, g, θ and v stand from their optimal values.", [*_GAPS], ["seconds"]),
    ],
)

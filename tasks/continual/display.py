"""A stream's scores, its accuracy matrices, and the BOME paper's table 2."""

from bisweep.tasks.continual.baselines import LEARNERS
from bisweep.tasks.display import Display, Heatmap, Score, ScoreTable

DISPLAY = Display(
    scores={
        "acc": Score("ACC", True, per_cent=True),
        "nbt": Score("NBT", False, per_cent=True),
        "ft": Score("FT", True, per_cent=True),
    },
    views=[
        ScoreTable(
            "continual",
            "Continual learning, on test. Higher ACC and FT, and lower NBT, are better.",
            ["acc", "nbt", "ft"],
            baselines=[kind.name for kind in LEARNERS],
            prefix="CTN + ",
        ),
        Heatmap(
            "accuracy_matrices",
            "Each task's accuracy as the stream goes on (the mean over seeds). Forgetting fades a column.",
            "accuracy_matrix",
            "test_accuracy",
            axis_labels=("task scored", "tasks seen"),
        ),
    ],
    steps="tasks seen",
    printed=["accuracy_matrix"],
)

"""The result of a study, or of scoring several folders of masks."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from ibunet.comparisons.rows import Row, make_rows
from ibunet.comparisons.tables import Table, details, overview
from ibunet.comparisons.trials import SCORES, Trial, grouped
from ibunet.datasets.tables import write_table
from ibunet.errors import listed
from ibunet.metrics.results import GROUPS, CaseScores, plain
from ibunet.storage import PathLike

_KEYS = "model,trained_on,training_set,training_cases,seed,test_set,corruption,strength,case,label"


@dataclass(frozen=True, eq=False)
class Comparison:
    """Trials, and for each model but the baselines the one that it is tested against.

    Attributes:
        facts: What the report says of how the models came about.
        failures: Each run that is missing, and why.
    """

    title: str
    trials: Sequence[Trial]
    baselines: Mapping[str, str]
    facts: Table | None = None
    failures: Sequence[str] = ()

    @cached_property
    def rows(self) -> list[Row]:
        """Means, intervals and tests, for each group of training sets, condition and model."""
        return make_rows(self.trials, self.baselines)

    @cached_property
    def tables(self) -> list[Table]:
        """The overview, each score in detail, and then Dice by training set and by label."""
        tables = [overview("Overview", self.rows)]
        tables += [details(name, self.rows, score) for score, name in SCORES.items()]
        groups = grouped({trial.training for trial in self.trials}, lambda each: each.group)
        if any(len(sets) > 1 for sets in groups.values()):
            rows = make_rows(self.trials, self.baselines, training=lambda t: t.training.name)
            tables.append(details("Dice by training set", rows, "dice"))
        if any(len(trial.labels) > 1 for trial in self.trials):
            rows = make_rows(self.trials, self.baselines, labels=lambda trial: trial.labels)
            tables.append(details("Dice by label", rows, "dice"))
        return tables

    @cached_property
    def group_table(self) -> Table | None:
        """The mean Dice of the cases that are no independent test, if there are any."""
        trials = grouped(self.trials, lambda trial: (trial.model, trial.condition))
        rows = []
        for (model, condition), own in trials.items():
            for group, reason in GROUPS.items():
                if found := [
                    t.evaluation.groups[group] for t in own if group in t.evaluation.groups
                ]:
                    names = listed(dict.fromkeys(name for each in found for name in each.cases))
                    dice = statistics.fmean(each.mean.dice for each in found)
                    rows.append([str(condition), model, reason, f"{dice:.3f}", names])
        has_others = any(
            len(t.evaluation.case_groups) < len(t.evaluation.cases) for t in self.trials
        )
        note = (
            "They are left out of all other figures."
            if has_others
            else "There are no other cases, so all figures are of these."
        )
        header = ["Condition", "Model", "Reason", "Dice", "Cases"]
        return Table("Cases that are no independent test", note, header, rows, 3) if rows else None

    def write_csv(self, path: PathLike) -> None:
        """Write a row per run, condition, case and label. Scores that do not apply are empty."""
        header = [
            *_KEYS.split(","),
            *(field.name for field in fields(CaseScores)),
            "tolerance_mm",
            "group",
        ]
        rows = [
            [
                *(t.model, t.training.group, t.training.name, t.training.cases, t.seed),
                *(t.condition.dataset, t.condition.corruption or "none", t.condition.strength),
                *(case, label, *plain(scores).values(), t.evaluation.tolerance_mm),
                t.evaluation.case_groups.get(case, ""),
            ]
            for t in self.trials
            for case, labels in t.evaluation.cases.items()
            for label, scores in labels.items()
        ]
        write_table(Path(path), [header, *rows])

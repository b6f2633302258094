"""Several models' reports on the same samples, as one table."""

from collections.abc import Mapping

from .results import Report
from .tables import Table, Tabular
from .units import heading, shown


class Ranking(Tabular):
    """A row per model, and each model's paired difference from the first with its 95% interval."""

    def __init__(self, reports: Mapping[str, Report]) -> None:
        self.reports = reports
        first, *others = reports
        self.differences = {name: reports[name].compare(reports[first]) for name in others}

    def tables(self) -> list[Table]:
        first = next(iter(self.reports))
        units = {name: unit for report in self.reports.values() for name, unit in report.units.items()}
        names = list(dict.fromkeys(name for report in self.reports.values() for name in report.measures))
        values = [
            (model, *(shown(report.metrics.get(name), name, units) for name in names))
            for model, report in self.reports.items()
        ]
        differences = [
            (model, heading(name, units), *(shown(value, name, units) for value in row), row.verdict)
            for model, comparison in self.differences.items()
            for name, row in comparison.items()
        ]
        return [
            [("model", *(heading(name, units) for name in names)), *values],
            [(f"against {first}", "metric", "difference", "low", "high", "it is"), *differences],
        ]

"""`fuseval compare`: the paired differences between two stored reports."""

import argparse
import math

from ..report import Report
from ..report.tables import as_json, as_text


def run(options: argparse.Namespace) -> None:
    first = Report.from_json(options.first)
    second = Report.from_json(options.second)
    comparison = first.compare(second, options.confidence)
    rows = {
        name: {"first": first.metrics[name], "second": second.metrics[name]} | row._asdict()
        for name, row in comparison.items()
    }
    if options.json:
        print(as_json({name: row | {"significant": comparison[name].significant} for name, row in rows.items()}))
        return
    percent = 100 * options.confidence
    print(f"{options.first} minus {options.second}: {len(first.indices)} samples, {percent:g}% intervals\n")
    header = "metric", "first", "second", "difference", "low", "high", "first is"
    print(as_text([header, *((name, *row.values(), comparison[name].verdict) for name, row in rows.items())]))
    if any(math.isnan(row.low) for row in comparison.values()):
        print(
            "\nThere is no interval for a maximum, a percentile or a value that is not finite; nor, in a file of "
            "version 1, for a metric that weighs samples unequally."
        )

"""The benchmarks print Markdown."""

import statistics


def cell(rates: list[float]) -> str:
    middle = statistics.median(rates)
    spread = (max(rates) - min(rates)) / 2 / middle
    return f"{middle:,.{0 if middle >= 100 else 1}f} ±{spread:.0%}"


def table(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))

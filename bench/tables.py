"""The benchmarks print Markdown."""

import statistics


def summary(rates: list[float]) -> dict[str, float]:
    middle = statistics.median(rates)
    return {"median": middle, "spread": (max(rates) - min(rates)) / 2 / middle}


def cell(rates: list[float]) -> str:
    middle, spread = summary(rates).values()
    return f"{middle:,.{0 if middle >= 100 else 1}f} ±{spread:.0%}"


def table(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))

"""Printing each figure beside its peer or floor, the ratio, and its goal."""

import statistics
import time
from typing import NamedTuple

missed = []


class Goal(NamedTuple):
    text: str
    is_met: object


def at_most(limit):
    return Goal(f"at most {limit:,g}", lambda value, _: value <= limit)


def at_least(limit):
    return Goal(f"at least {limit:,g}", lambda value, _: value >= limit)


def better_than(other, times):
    return Goal(f"{times:g}x less than {other}", lambda value, others: value * times <= others[other])


def within(other, times):
    return Goal(f"within {times:g}x of {other}", lambda value, others: value <= others[other] * times)


def heading(text):
    print(f"\n## {text}\n\n| Figure | rollbook | Beside | Goal |\n|---|---|---|---|", flush=True)


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(ours, theirs):
    return f"{theirs / ours:.1f}x ours" if theirs > ours else f"ours {ours / theirs:.2f}x"


def show(name, value, unit, *goals, **others):
    others = {other.replace("_", " "): theirs for other, theirs in others.items() if theirs is not None}
    beside = "; ".join(f"{other} {_number(theirs)} ({_ratio(value, theirs)})" for other, theirs in others.items())
    verdicts = [(goal.text, goal.is_met(value, others)) for goal in goals]
    missed.extend(f"{name}: {text}" for text, met in verdicts if not met)
    goals = "; ".join(f"{text}: {'met' if met else 'MISSED'}" for text, met in verdicts)
    print(f"| {name} | {_number(value)} {unit} | {beside} | {goals} |", flush=True)


def microseconds(function, repeats=2000):
    """For one call: the median of five batches."""
    batches = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(repeats):
            function()
        batches.append((time.perf_counter() - started) / repeats * 1e6)
    return statistics.median(batches)


async def milliseconds(function, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        await function()
        times.append((time.perf_counter() - started) * 1e3)
    return statistics.median(times)

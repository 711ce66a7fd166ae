"""Turning results into the plain data that --json prints."""

from fractions import Fraction
from typing import Any

from ..conversions.result import FileResult
from ..media.latent_files.facts import ClipFacts
from ..media.sequences import ListedSequence
from ..notices import Audience, note_texts, warning_texts
from ..tiling.planning.plan import Plan

Data = dict[str, Any]
_PLAN_FIGURES = (
    "exact",
    "working_bytes",
    "host_bytes",
    "parked_bytes",
    "prepared_bytes",
    "flops",
    "tiles",
    "stretch_frames",
    "saved_share",
)


def of_plan(plan: Plan) -> Data:
    """Return a plan's figures, notes and warnings."""
    figures = {name: getattr(plan, name) for name in _PLAN_FIGURES}
    figures |= {"device": str(plan.device), "precision": str(plan.dtype).removeprefix("torch.")}
    notes = note_texts(plan.notices, Audience.COMMAND_LINE)
    return {"plan": figures, "notes": notes, "warnings": warning_texts(plan.notices, Audience.COMMAND_LINE)}


def of_facts(facts: ClipFacts) -> Data:
    """Return the known facts of a clip. Ratios become text such as "24000/1001", so that they stay exact."""
    return {name: str(value) if isinstance(value, Fraction) else value for name, value in facts.known().items()}


def of_sequence(sequence: ListedSequence) -> Data:
    """Return how numbered pictures were understood: their pattern, their first and last number, and their count."""
    numbers = sequence.numbers
    return {"pattern": sequence.names.pattern.name, "first": numbers[0], "last": numbers[-1], "count": len(numbers)}


def of_result(result: FileResult) -> Data:
    """Return the path, the latent's shape, the clip's facts and the plan of a finished conversion."""
    data = {"output": str(result.path), "latent_shape": result.latent_shape, "clip": of_facts(result.facts)}
    return data | of_plan(result.plan)

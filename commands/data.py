"""Results as --json prints them."""

from fractions import Fraction
from typing import Any

from ..conversions.result import FileResult
from ..media.facts import ClipFacts
from ..notices import Audience, note_texts, warning_texts
from ..tiling.planning.plan import Plan

Data = dict[str, Any]
_FIGURES = (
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
    figures = {name: getattr(plan, name) for name in _FIGURES}
    figures |= {"device": str(plan.device), "precision": str(plan.dtype).removeprefix("torch.")}
    notes = note_texts(plan.notices, Audience.COMMAND_LINE)
    return {"plan": figures, "notes": notes, "warnings": warning_texts(plan.notices, Audience.COMMAND_LINE)}


def of_facts(facts: ClipFacts) -> Data:
    """Ratios stay exact, as in "24000/1001"."""
    return {name: str(value) if isinstance(value, Fraction) else value for name, value in facts.known().items()}


def of_result(result: FileResult) -> Data:
    data = {"output": str(result.path), "latent_shape": result.latent_shape, "clip": of_facts(result.facts)}
    return data | of_plan(result.plan)

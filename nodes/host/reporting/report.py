"""What a node has to say about its run, as data."""

from collections.abc import Sequence
from typing import NamedTuple

from ....notices import Audience, Notice, note_texts, warning_texts
from ....tiling.device.memory import gib_text
from ....vae.jobs.job import Job
from .obstacle import own_tiles

EXACT = "Exact"
NOT_EXACT = "Not exact"
HANDED_OVER = "Handed over"
IN_PIECES = "In pieces"
OWN_CHUNKS = "Its own result"  # of a `ChunkedVAE`


class Call(NamedTuple):
    """One encode or decode, or several that went alike."""

    verb: str
    outcome: str  # one of those above
    reason: str  # why it was not exact, phrased to follow "because"
    memory_bytes: int | None  # what the plan allowed for; or, where it was handed over, what ComfyUI expected
    in_ram: bool  # that memory was RAM, not a GPU's
    seconds: float
    times: int = 1
    file_bytes: int = 0  # of a result that lies in a file, for lack of RAM

    @property
    def figures(self) -> str:
        """Its memory and its time, such as "1.20 GiB of GPU memory, 12.5 s"."""
        memory = "no memory limit"
        if self.memory_bytes is not None:
            memory = f"{gib_text(self.memory_bytes)} of {'RAM' if self.in_ram else 'GPU memory'}"
            if self.outcome in (HANDED_OVER, OWN_CHUNKS):
                memory += " by ComfyUI's estimate"
        calls = f" for {self.times} calls" if self.times > 1 else ""
        file = f", with its {gib_text(self.file_bytes)} of frames in a temporary file" if self.file_bytes else ""
        return f"{memory}, {self.seconds:.1f} s{calls}{file}"


class Report(NamedTuple):
    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    details: str = ""  # the editor folds them away
    calls: Sequence[Call] = ()

    def __str__(self) -> str:
        head = "\n".join([*(f"Warning: {text}" for text in self.warnings), *self._all_lines()])
        return "\n\n".join(filter(None, [head, self.details]))

    def _all_lines(self) -> list[str]:
        return [*(f"{call.outcome}: {call.figures}" for call in self.calls), *self.lines]

    def for_the_editor(self) -> dict[str, object]:
        """Return the form that web/results.js shows."""
        return {"warnings": self.warnings, "lines": self._all_lines(), "details": self.details}

    def with_lines(self, *lines: str) -> "Report":
        return self._replace(lines=[*self.lines, *lines])

    def with_notices(self, notices: Sequence[Notice]) -> "Report":
        warnings = [*self.warnings, *warning_texts(notices, Audience.EDITOR)]
        return self.with_lines(*note_texts(notices, Audience.EDITOR))._replace(warnings=warnings)

    def in_pieces(self, verb: str) -> "Report":
        """Take back that the calls were exact: each was, but the node has put its result together from them."""
        reason, remedy = own_tiles(verb)
        calls = [
            call._replace(outcome=IN_PIECES, reason=reason)
            if call.verb == verb and call.outcome in (EXACT, OWN_CHUNKS)
            else call
            for call in self.calls
        ]
        warning = f"The {verb} may have seams, because {reason}. {remedy}"
        return Report(self.lines, self.warnings, calls=calls).merged_with(Report(warnings=[warning]))

    def merged_with(self, later: "Report") -> "Report":
        """Return one report for both. Nothing is said twice, and calls that went alike are added up."""
        calls: dict[tuple[str, ...], Call] = {}
        for call in *self.calls, *later.calls:
            kind = call.verb, call.outcome, call.reason
            calls[kind] = _added_up(calls[kind], call) if kind in calls else call
        return Report(
            list(dict.fromkeys([*self.lines, *later.lines])),
            list(dict.fromkeys([*self.warnings, *later.warnings])),
            later.details or self.details,
            list(calls.values()),
        )


def _added_up(first: Call, second: Call) -> Call:
    most_bytes = max(filter(None, [first.memory_bytes, second.memory_bytes]), default=None)
    return first._replace(
        memory_bytes=most_bytes,
        seconds=first.seconds + second.seconds,
        times=first.times + second.times,
        file_bytes=first.file_bytes + second.file_bytes,
    )


def report_on(job: Job, seconds: float, audience: Audience = Audience.EDITOR) -> Report:
    """Report on a job that has run. What was assumed about the VAE's file goes under the details."""
    plan = job.plan
    layout = job.source.layout
    warnings = warning_texts(plan.notices, audience)
    reason = ""
    if not plan.exact:
        reason = job.source.why_inexact or "temporal_overlap is on"
        remedy = "" if job.source.why_inexact else " Set it to -1 for the exact result."
        warnings.append(f"Not exact, as {reason}.{remedy}")
    outcome = EXACT if plan.exact else NOT_EXACT
    call = Call(job.source.verb, outcome, reason, plan.working_bytes, plan.device.type == "cpu", seconds)
    if job.result_folder:
        call = call._replace(file_bytes=job.output_bytes)
    lines = note_texts([notice for notice in plan.notices if not notice.is_detail], audience)
    title = f"{layout.name}, {job.source.verb}d in {seconds:.1f} s"
    return Report(lines, warnings, "\n".join([title, *plan.description(), *layout.assumptions]), [call])

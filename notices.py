"""What the pack tells its users, as data. A notice gets its words where it is shown, because a setting is an argument
in Python, a flag on the command line and an input in the editor."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto


class Audience(Enum):
    PYTHON = auto()
    COMMAND_LINE = auto()
    EDITOR = auto()  # on one of this pack's nodes
    STOCK_NODE = auto()  # in the editor, on a node that lacks this pack's inputs


@dataclass(frozen=True)
class Wording:
    """A sentence that differs by audience. One that is left out reads as in Python."""

    python: str
    command_line: str | None = None
    editor: str | None = None
    stock_node: str | None = None

    def text(self, audience: Audience) -> str:
        if audience is Audience.COMMAND_LINE:
            return self.command_line or self.python
        if audience is Audience.EDITOR:
            return self.editor or self.python
        if audience is Audience.STOCK_NODE:
            return self.stock_node or self.editor or self.python
        return self.python


Sentence = str | Wording


def flag_of(setting: str) -> str:
    """Return a setting's name as the command line spells it."""
    return f"--{setting.replace('_', '-')}"


def naming(setting: str, template: str) -> Wording:
    """Make a sentence from a template whose {} stands for the name of a setting."""
    return Wording(template.format(setting), command_line=template.format(flag_of(setting)))


def worded(sentences: Iterable[Sentence], audience: Audience) -> str:
    """Join sentences into one text for this audience."""
    return " ".join(each if isinstance(each, str) else each.text(audience) for each in sentences)


@dataclass(frozen=True)
class Notice:
    sentences: tuple[Sentence, ...]
    is_warning: bool  # something is lost, or may be a mistake
    is_detail: bool = False  # the editor folds it away

    def text(self, audience: Audience = Audience.PYTHON) -> str:
        return worded(self.sentences, audience)


def note(*sentences: Sentence) -> Notice:
    return Notice(sentences, is_warning=False)


def warning(*sentences: Sentence) -> Notice:
    return Notice(sentences, is_warning=True)


def warning_texts(notices: Iterable[Notice], audience: Audience = Audience.PYTHON) -> list[str]:
    """Word the notices that are warnings."""
    return [notice.text(audience) for notice in notices if notice.is_warning]


def note_texts(notices: Iterable[Notice], audience: Audience = Audience.PYTHON) -> list[str]:
    """Word the notices that are not warnings."""
    return [notice.text(audience) for notice in notices if not notice.is_warning]

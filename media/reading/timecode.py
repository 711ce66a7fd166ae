"""A file's timecode, and counting on from it."""

import re
from fractions import Fraction

import av


def timecode_of(container: av.container.InputContainer) -> str | None:
    """Return the first well-formed timecode in the metadata of the streams, or else of the container."""
    for metadata in [*(stream.metadata for stream in container.streams), container.metadata]:
        for key, text in metadata.items():
            if key.lower() == "timecode" and re.fullmatch(r"\d\d:\d\d:\d\d[:;.]\d{2,3}", text):
                return text
    return None


def advanced(timecode: str, rate: Fraction, seconds: Fraction, new_rate: Fraction) -> str:
    """Return the timecode so many seconds after one at `rate`, with its frames counted at `new_rate`.

    Drop-frame counting, which is written with `;`, skips the first 2 frame labels (4 at 60 frames per second) of every
    minute but each tenth.
    """
    hour, minute, second, frame = map(int, re.split("[:;.]", timecode))
    labels_per_second = max(1, round(rate))
    new_labels_per_second = max(1, round(new_rate))
    is_drop_frame = timecode[8] != ":" and labels_per_second % 30 == 0
    skipped_per_minute = labels_per_second // 15 if is_drop_frame else 0

    # From the label to a count of real frames.
    minutes = 60 * hour + minute
    label = (60 * minutes + second) * labels_per_second + frame
    frames = label - skipped_per_minute * (minutes - minutes // 10)
    frames += round(seconds * rate)

    # From that count back to a label.
    frames_per_short_minute = 60 * labels_per_second - skipped_per_minute
    frames_per_ten_minutes = 600 * labels_per_second - 9 * skipped_per_minute
    tens_of_minutes, remaining_frames = divmod(frames, frames_per_ten_minutes)
    short_minutes = 9 * tens_of_minutes + max(0, remaining_frames - skipped_per_minute) // frames_per_short_minute
    label = frames + skipped_per_minute * short_minutes

    second, frame = divmod(label, labels_per_second)
    new_frame = frame * new_labels_per_second // labels_per_second
    separator = ";" if is_drop_frame and new_labels_per_second == labels_per_second else ":"
    return f"{second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}{separator}{new_frame:02}"

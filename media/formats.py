"""The formats that a video is written in, and the settings of one file."""

import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from ..errors import InputError, check_choice
from ..notices import Notice, warning
from . import kinds
from .rates import checked_rate
from .sequences import PictureSequence
from .tags import HDR_TRANSFERS, Tags, is_hd

QUALITIES = {"best": 10, "high": 17, "medium": 23, "low": 28}  # the constant rate factor of x264 and x265
_PRORES_PROFILES = {"best": "4444", "high": "hq", "medium": "standard", "low": "lt"}


class Format(NamedTuple):
    """One kind of output: its codecs, its container, and what writing it takes."""

    label: str
    codec: str
    container: str  # a sequence's parts have one too: each packet is a picture's file
    suffixes: tuple[str, ...]
    kind: str  # of the earlier files that it may replace
    encoder_bytes_per_pixel: int
    has_alpha: bool = True
    sound_codec: str | None = None  # None for a sequence
    copied_sound: str = ""  # a regular expression for the sound codecs that players expect in this container

    @property
    def is_sequence(self) -> bool:
        """Whether each frame is written as a numbered picture."""
        return self.sound_codec is None

    def can_copy(self, sound: av.AudioStream) -> bool:
        """Say whether a sound track can go into this container without being encoded again."""
        codec = sound.codec.canonical_name
        if self.container != "matroska" and codec == "mp3" and sound.rate < 16000:
            return False  # MP3 at such rates is not standard in MP4 and MOV
        return bool(re.fullmatch(self.copied_sound, codec))


_IN_MP4 = "aac|mp3|ac3|eac3|alac|opus|flac"
_IN_MOV = "aac|mp3|ac3|eac3|alac|pcm_(s(16|24|32)|f(32|64))[lb]e"
_IN_MKV = f"{_IN_MP4}|mp2|vorbis|dts|truehd|pcm_(s(16|24|32)[lb]e|f(32|64)le)"
_H265_SUFFIXES = (".h265.mp4", ".hevc.mp4")
FORMATS = {
    "h264": Format("H.264", "h264", "mp4", (".mp4", ".m4v"), kinds.MP4, 300, False, "aac", _IN_MP4),
    "h265": Format("10-bit H.265", "libx265", "mp4", _H265_SUFFIXES, kinds.MP4, 600, False, "aac", _IN_MP4),
    "prores": Format("ProRes", "prores_ks", "mov", (".mov",), kinds.MP4, 40, True, "pcm_s24le", _IN_MOV),
    "ffv1": Format("FFV1", "ffv1", "matroska", (".mkv",), kinds.MATROSKA, 200, True, "pcm_s24le", _IN_MKV),
    "png": Format("16-bit PNG", "png", "mov", (".png",), kinds.PICTURE, 40),
    "exr": Format("EXR", "exr", "mov", (".exr",), kinds.PICTURE, 80),
}
NAMES = ".mp4 (H.264), .h265.mp4 (H.265), .mov (ProRes), .mkv (FFV1), _%04d.png or _%04d.exr"


def format_of(path: Path, asked: str | None) -> str:
    """Return the key in `FORMATS` that a file's name picks. If a format is asked for, the name must suit that one."""
    name = path.name.lower()
    fitting = [key for key, form in FORMATS.items() if name.endswith(form.suffixes)]  # the last is the most specific
    is_h265_in_plain_mp4 = asked == "h265" and fitting == ["h264"]
    if asked is not None and asked not in fitting and not is_h265_in_plain_mp4:
        suffix = checked_format(asked).suffixes[0]
        raise InputError(f"The output {path} would be {FORMATS[asked].label} under another name. End it in {suffix}.")
    if not fitting:
        raise InputError(f"The output {path} names no format that this pack writes. End it in {NAMES}.")
    if FORMATS[fitting[-1]].is_sequence and not PictureSequence.of(path):
        raise InputError(f"The output {path} needs a place for each frame's number, as in name_%04d{path.suffix}.")
    return asked or fitting[-1]


def checked_format(name: str) -> Format:
    """Return the format of this name, or raise if there is none or PyAV cannot write it."""
    check_choice("The format", name, FORMATS)
    if FORMATS[name].codec not in av.codecs_available:
        raise InputError(f"This build of PyAV cannot write {FORMATS[name].label}. Install the one from PyPI.")
    return FORMATS[name]


class Encoding(NamedTuple):
    """The settings with which one video is written."""

    rate: Fraction
    quality: str = "high"
    pixel_aspect: Fraction | None = None
    format: str = "h264"
    tags: Tags = Tags()
    alpha: bool = False  # the frames have it, whether or not the format does

    @staticmethod
    def checked(frame_rate: float | Fraction, quality: str = "high", format: str = "h264") -> "Encoding":
        """Return an encoding with the user's settings, or raise if one of them cannot be used."""
        check_choice("The quality", quality, QUALITIES)
        checked_format(format)
        return Encoding(checked_rate(frame_rate), quality, format=format)

    @property
    def form(self) -> Format:
        """The `Format` that `format` names."""
        return FORMATS[self.format]

    @property
    def written_tags(self) -> Tags:
        """The colour tags that the file gets. ProRes has no tag for the range, so its range is always limited."""
        return self.tags._replace(range="tv") if self.format == "prores" else self.tags

    def with_the_assumed_matrix(self, height: int, width: int) -> "Encoding":
        """Return the encoding with the colour matrix that players assume at this size, so that it needs no tag."""
        if is_hd(height, width) or self.tags.matrix != "bt709":
            return self
        return self._replace(tags=self.tags._replace(matrix="smpte170m"))

    def needs_its_tags(self, height: int, width: int) -> bool:
        """Say whether a player would show other colours if the file lost its tags."""
        assumed_matrices = ["bt709"] if is_hd(height, width) else ["smpte170m", "bt470bg"]
        tags = self.tags
        return tags.matrix not in assumed_matrices or tags.transfer in HDR_TRANSFERS

    def encoder_bytes(self, height: int, width: int) -> int:
        """Estimate the host memory that writing takes. In H.264 and H.265, most is look-ahead and reference frames."""
        return 32 * 2**20 + self.form.encoder_bytes_per_pixel * height * width

    def warnings(self, height: int, width: int) -> list[Notice]:
        """Return a warning for each thing that the clip loses in this format, or raise if its size is unwritable."""
        if self.format == "h265" and (width < 64 or height < 16):  # x265 corrupts memory on narrower pictures
            raise InputError(f"H.265 needs at least 64 x 16 pixels, not {width} x {height}. Choose another format.")
        notices = []
        if self.alpha and not self.form.has_alpha:
            notices.append(
                warning(
                    f"The alpha channel is left out: {self.form.label} has none. ProRes, FFV1, PNG and EXR keep it."
                )
            )
        if self.format in ("h264", "h265") and (height % 2 or width % 2):
            notices.append(
                warning(
                    f"{width} x {height} has an odd side, so the colours are stored as 4:4:4, which many phones and "
                    "browsers cannot play. Crop it to even sides for those."
                )
            )
        if self.format == "h264" and self.tags.transfer in HDR_TRANSFERS:
            notices.append(
                warning("The clip is HDR, and H.264's 8 bits may show bands. The other formats have 10 or more.")
            )
        if self.format in ("ffv1", "exr") and self.pixel_aspect not in (None, 1):
            notices.append(
                warning(f"The clip's pixels are not square ({self.pixel_aspect}), which this file will not say.")
            )
        return notices

    def pixel_format(self, height: int, width: int) -> str:
        """Return FFmpeg's name for the pixel format to write. Chroma is subsampled only along sides that are even."""
        alpha = "a" if self.alpha else ""
        has_odd_width = width % 2 == 1
        has_odd_side = has_odd_width or height % 2 == 1
        is_prores_4444 = self.alpha or has_odd_width or self.quality == "best"
        return {
            "h264": "yuv444p" if has_odd_side else "yuv420p",
            "h265": "yuv444p10le" if has_odd_side else "yuv420p10le",
            "prores": f"yuv{alpha}444p10le" if is_prores_4444 else "yuv422p10le",
            "ffv1": f"gbr{alpha}p16le",
            "png": "rgba64be" if alpha else "rgb48be",
            "exr": f"gbr{alpha}pf32le",
        }[self.format]

    def options(self, pixel_format: str) -> dict[str, str]:
        """Return the options for FFmpeg's encoder."""
        crf = str(QUALITIES[self.quality])
        return {
            # Without cpu-independent, x264 on AVX-512 gives another file at each run. stitchable gives all parts one
            # header.
            "h264": {"crf": crf, "x264-params": "cpu-independent=1:stitchable=1"},
            "h265": {"crf": crf, "x265-params": "log-level=none:info=0:open-gop=0"},
            "prores": {"profile": _PRORES_PROFILES["best" if "444" in pixel_format else self.quality]},
            "ffv1": {"level": "3", "g": "1"},  # with checksums, and every frame by itself, as archives ask
            "png": {"pred": "up", "compression_level": "3"},
            "exr": {"compression": "zip16"},
        }[self.format]

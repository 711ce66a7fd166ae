"""A video's colour tags: FFmpeg's names for them, and their numbers in ITU-T H.273."""

from typing import Any, NamedTuple

PRIMARIES_TAGS = {
    "bt709": 1, "bt470m": 4, "bt470bg": 5, "smpte170m": 6, "smpte240m": 7, "film": 8, "bt2020": 9, "smpte428": 10,
    "smpte431": 11, "smpte432": 12, "ebu3213": 22,
}  # fmt: skip
TRANSFER_TAGS = {
    "bt709": 1, "bt470m": 4, "bt470bg": 5, "smpte170m": 6, "smpte240m": 7, "linear": 8, "log100": 9, "log316": 10,
    "iec61966-2-4": 11, "bt1361e": 12, "iec61966-2-1": 13, "bt2020-10": 14, "bt2020-12": 15, "smpte2084": 16,
    "smpte428": 17, "arib-std-b67": 18,
}  # fmt: skip
MATRIX_TAGS = {"bt709": 1, "fcc": 4, "bt470bg": 5, "smpte170m": 6, "smpte240m": 7, "bt2020nc": 9}
RANGE_TAGS = {"tv": 1, "pc": 2}
LUMA_WEIGHTS = {  # of red and blue
    "bt709": (0.2126, 0.0722),
    "fcc": (0.3, 0.11),
    "bt470bg": (0.299, 0.114),
    "smpte170m": (0.299, 0.114),
    "smpte240m": (0.212, 0.087),
    "bt2020nc": (0.2627, 0.0593),
}
HDR_TRANSFERS = ("smpte2084", "arib-std-b67")  # PQ and HLG
_RGB_MATRIX = 0  # the matrix tag of frames that are not YUV


class Tags(NamedTuple):
    primaries: str = "bt709"
    transfer: str = "bt709"
    matrix: str = "bt709"
    range: str = "tv"

    def put_on(self, target: Any, rgb: bool) -> None:
        """Set these tags on a frame or an encoder. One that holds RGB gets no matrix, and the full range."""
        target.color_primaries = PRIMARIES_TAGS[self.primaries]
        target.color_trc = TRANSFER_TAGS[self.transfer]
        target.colorspace = _RGB_MATRIX if rgb else MATRIX_TAGS[self.matrix]
        target.color_range = RANGE_TAGS["pc" if rgb else self.range]


def name_of(number: int, tags: dict[str, int]) -> str | None:
    """Return the name that one of the tables above has for a tag's number, or None."""
    return next((name for name, each in tags.items() if each == number), None)


def is_hd(height: int, width: int) -> bool:
    """Say whether players take a video of this size, if it has no tags, for BT.709 and not for BT.601."""
    return max(width, height) >= 1280 or min(width, height) >= 720

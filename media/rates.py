"""Frame rates."""

from fractions import Fraction

from ..errors import InputError

_USUAL = 8, 12, 15, 16, 20, 24, 25, 30, 48, 50, 60
_NTSC = [Fraction(1000 * whole, 1001) for whole in (24, 30, 48, 60, 120)]


def is_same_rate(one: float | Fraction, other: float | Fraction) -> bool:
    """Say whether two rates differ only by rounding: 23.976 and 23.98 are 24000/1001, and 24 is not."""
    return abs(float(one) / float(other) - 1) < 4e-4


def as_standard(rate: Fraction) -> Fraction:
    """Return the NTSC rate that `rate` stands for, or else `rate` itself.

    People type 29.97, and containers round, where 30000/1001 is meant.
    """
    return next((each for each in _NTSC if is_same_rate(rate, each)), rate)


def rates_that_fit(frames: int, seconds: Fraction, slack_seconds: Fraction) -> list[Fraction]:
    """Return the usual rates at which so many frames last about so long, the nearest first."""
    rates = [Fraction(rate) for rate in _USUAL if abs(Fraction(frames, rate) - seconds) <= slack_seconds]
    return sorted(rates, key=lambda rate: abs(frames / rate - seconds))


def nearest_usual(rate: Fraction) -> Fraction:
    """Return the whole or the NTSC rate that a measured one stands for, or else that one itself."""
    nearest = min([Fraction(round(rate)), *_NTSC], key=lambda each: abs(each - rate))
    return nearest if abs(nearest - rate) < rate / 100 else rate.limit_denominator(1001)


def checked_rate(frame_rate: float | Fraction) -> Fraction:
    """Return a frame rate as a fraction that a container can store, or raise if it is out of range."""
    if not 0.01 <= frame_rate <= 1000:
        raise InputError(f"The frame rate is {frame_rate}. Give 0.01 to 1000 frames per second.")
    return as_standard(Fraction(float(frame_rate)).limit_denominator(1001))

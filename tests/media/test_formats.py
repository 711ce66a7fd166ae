"""Each output format, as FFmpeg reads it back, and sound and timecode from another file."""

from fractions import Fraction
from pathlib import Path

import pytest
import torch

import tiled_video_vae as tvv
from support.ffmpeg import BEEP, ffmpeg, make, make_hlg_prores, needs_ffmpeg, pictures_in, probe, seen, track_of
from support.files import beeps, extend
from support.models import distance
from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.recording import Recording
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.media.formats import Encoding
from tiled_video_vae.media.reading.timecode import advanced
from tiled_video_vae.media.reading.video_reader import VideoReader
from tiled_video_vae.media.tags import Tags

pytestmark = needs_ffmpeg
NTSC, HLG_TAGS = Fraction(24000, 1001), Tags("bt2020", "arib-std-b67", "bt2020nc")
COLOUR = "color_primaries color_transfer color_space color_range"
# name, codec and pixel format, and the largest error on flat colours:
# two steps of 8-bit YUV, four of 10-bit, or half a step of RGB
OUTPUTS = {
    "h264": ("a.mp4", "h264 yuv420p", 2 / 219),
    "h265": ("a.mp4", "hevc yuv420p10le", 4 / 876),
    "prores": ("a.mov", "prores yuv422p10le", 4 / 876),
    "ffv1": ("a.mkv", "ffv1 gbrp16le", 0.51 / 65535),
    "png": ("a_%04d.png", "png rgb48be", 0.51 / 65535),
    "exr": ("a_%04d.exr", "exr gbrpf32le", 0),
}


def written(path, pictures, **settings):
    encoding = Encoding(NTSC, alpha=pictures.shape[3] == 4, **settings)
    Recording(path, HeldFrames(pictures), encoding, path.parent).run()
    return path


def flat(frames, channels=3, height=18, width=66):
    colours = torch.rand(frames, 1, 1, channels, generator=torch.Generator().manual_seed(0))
    return colours.expand(-1, height, width, -1)


@pytest.mark.parametrize("format", OUTPUTS)
def test_a_format_in_several_parts_is_read_back_to_its_precision(tmp_path, format):
    (name, form, bound), pictures = OUTPUTS[format], flat(131)
    quality = "high" if format == "prores" else "best"
    path = written(tmp_path / name, pictures, format=format, quality=quality, tags=HLG_TAGS)
    assert seen(path, "codec_name pix_fmt nb_read_frames") == f"{form} 131"
    assert distance(pictures_in(path), pictures) <= bound
    with VideoReader(path) as reader:
        assert distance(torch.stack([*reader.pictures()]), pictures) <= max(bound, 1 / 65535)
        assert format == "exr" or reader.facts.tags[:2] == HLG_TAGS[:2]
    if "%" not in name:
        assert seen(path, "r_frame_rate color_primaries color_transfer") == "24000/1001 bt2020 arib-std-b67"
    assert not any(tmp_path.glob(".*"))


@pytest.mark.parametrize("frames", [1, 2])
def test_the_shortest_h265_clips(tmp_path, frames):
    path = written(tmp_path / "a.mp4", flat(frames), format="h265")
    assert distance(pictures_in(path), flat(frames)) < 4 / 255


@pytest.mark.parametrize("format", ["ffv1", "png", "exr", "prores"])
def test_alpha_and_odd_sides(tmp_path, format):
    noise = torch.rand(3, 17, 33, 4, generator=torch.Generator().manual_seed(0)) * 1.4 - 0.2
    (name, _, bound), pictures = OUTPUTS[format], flat(3, 4, 17, 33) if format == "prores" else noise
    path = written(tmp_path / name, pictures, format=format)
    assert distance(pictures_in(path, alpha=True), pictures if format == "exr" else pictures.clamp(0, 1)) <= bound
    assert format != "prores" or seen(path, "profile codec_tag_string") == "4444 ap4h"


@pytest.mark.parametrize("format", ["h264", "h265", "prores", "ffv1"])
def test_tags_and_pixel_shape(tmp_path, format):
    tags = Tags("bt470bg", "iec61966-2-1", "smpte170m", "pc")
    path = written(tmp_path / OUTPUTS[format][0], flat(3), format=format, tags=tags, pixel_aspect=Fraction(4, 3))
    aspect = None if format == "ffv1" else "4:3"
    assert ("not square" in str(Encoding(NTSC, "high", Fraction(4, 3), format).warnings(64, 64))) == (aspect is None)
    rest = {"prores": "smpte170m tv", "ffv1": "gbr pc"}.get(format, "smpte170m pc")
    assert seen(path, f"{COLOUR} sample_aspect_ratio") == f"bt470bg iec61966-2-1 {rest} {aspect}"
    assert distance(pictures_in(path), flat(3)) < 4 / 255
    assert format != "h265" or seen(path, "codec_tag_string") == "hvc1"


@pytest.mark.parametrize(
    ("first", "second"), [("prores", "prores"), ("h265", "h265"), ("h264", "ffv1"), ("png", "png")]
)
def test_an_earlier_video_in_any_format(tmp_path, first, second):
    earlier = written(tmp_path / OUTPUTS[first][0], flat(9)[:5], format=first)
    path = tmp_path / f"both{OUTPUTS[second][0]}"
    _, said = extend(earlier, path, flat(9)[5:], format=second, frame_rate=NTSC)
    assert distance(pictures_in(path), flat(9)) < 5 / 255 and ("encoded again" in said) == (first == "h264")


def shapes(frames, height, width):
    return (moving_shapes(frames, height, width, seed=1).movedim(0, 3) + 1) / 2


def test_an_hlg_prores_clip_with_sound_comes_back(run):
    make_hlg_prores("client.mov", pictures := shapes(22, 70, 102))
    run("encode client.mov --vae DEMO --extra-frames pad --extra-pixels pad")
    run("decode client.latent --vae DEMO --audio client.mov -o back.mov")
    facts = f"codec_name profile pix_fmt width height nb_read_frames r_frame_rate {COLOUR}"
    assert seen("back.mov", facts) == seen("client.mov", facts)
    assert seen("back.mov", "width height color_transfer") == "102 70 arib-std-b67"
    assert probe("back.mov")["video"][0]["tags"]["timecode"] == "10:00:00:00"
    assert track_of("back.mov", copied=True) == track_of("client.mov", copied=True)[: 3 * 22 * 2002]
    assert psnr_db(2 * (pictures_in("back.mov") - pictures)) > 24
    assert "may show bands" in run("decode client.latent --vae DEMO")
    make_hlg_prores("client.mov", pictures, in_frames=False)
    run("encode client.mov --vae DEMO")
    assert tvv.read_latent("client.latent").facts.tags == HLG_TAGS


@pytest.mark.parametrize("output", ["out.mp4", "out.mov", "out.mkv"])
@pytest.mark.parametrize("source", ["in.mov", "in.mkv", "in.ts"])
def test_sound_tracks_and_timecode_follow_the_frames_that_were_taken(run, source, output):
    second = "mp2" if source == "in.ts" else "pcm_s16le"
    options = f"-map 0 -map 1 -map 1 -c:v mpeg2video -c:a:0 aac -c:a:1 {second} -metadata:s:a:1 language=fra"
    make(source, shapes(50, 16, 16), f"{options} -timecode 00:59:59:20", "25", BEEP)
    run(f"encode {source} --vae DEMO --first-frame 5 --frame-count 21")
    text = run(f"decode in.latent --vae DEMO --frames 2: --audio {source} -o {output}")
    found, copied = probe(output), output == "out.mkv" or (output == "out.mov" and second != "mp2")
    instead = "aac" if output == "out.mp4" else "pcm_s24le"
    assert [track["codec_name"] for track in found["audio"]] == ["aac", second if copied else instead]
    assert ("is encoded as" in text) != copied and found["audio"][1]["tags"]["language"] == "fra"
    assert source == "in.ts" or track_of(output, copied=True) in track_of(source, copied=True)  # which adds headers
    for number in 0, 1:
        (expected,), start = beeps(source, number), float(probe(source)["video"][0]["start_time"])
        late = beeps(output, number)[0] - float(found["video"][0]["start_time"]) - (expected - start - 7 / 25)
        assert abs(late) < 0.003
    assert float(found["format"]["duration"]) == pytest.approx(19 / 25, abs=0.07)
    tags = {key.lower(): value for each in (found["format"], *found["video"]) for key, value in each["tags"].items()}
    assert tags.get("timecode") == (None if source == "in.ts" else "01:00:00:02")


PICTURE = "-f lavfi -i testsrc2=s=32x16:r=30:d=1"


@pytest.mark.parametrize(
    ("made", "rate"),
    [("-c:v libx264 a.avi", 30), ("a.h264", 30), ("a.ogv", 30), ("-vf fps=60000/1001 a.mkv", Fraction(60000, 1001))],
)
def test_rates_that_a_container_hides(run, made, rate):
    ffmpeg(f"{PICTURE} {made}")
    with VideoReader(Path(made.split()[-1])) as reader:
        assert (reader.frame_rate, len([*reader.pictures()]), reader.uneven_frame_seconds) == (rate, round(rate), [])


def test_interlacing_is_told(run):
    ffmpeg(f"{PICTURE} -s 64x64 -vf setfield=tff -flags +ildct+ilme a.mp4")
    assert "is interlaced" in run("encode a.mp4 --vae DEMO")


@pytest.mark.parametrize("output", ["out.mp4", "out.mov"])
def test_sound_with_a_gap_a_splice_or_an_odd_layout(run, output):
    tvv.write_latent("z.latent", torch.zeros(1, 16, 3, 2, 2), tvv.ClipFacts(frame_rate=4))
    ffmpeg(f"{BEEP} -af aselect=not(between(t\\,0.1\\,0.3)) -c:a pcm_s16le gap.mkv")
    run(f"decode z.latent --vae DEMO --audio gap.mkv -o {output}")
    assert beeps(output) == pytest.approx([0.5], abs=0.003)
    for first, second in ("mp2", "mp2 -ac 2"), ("aac", "aac"):
        Path("joined.ts").write_bytes(
            b"".join(ffmpeg(f"{BEEP} -t 1 -c:a {each} -f mpegts -") for each in (first, second))
        )
        run(f"decode z.latent --vae DEMO --audio joined.ts -o {output}")
        assert beeps(output) == pytest.approx([0.51, 1.55], abs=0.05)
    ffmpeg(f"{BEEP} -map 0 -map 0 -af pan=6.1|FC=c0 -c:a flac -disposition:a:0 0 -disposition:a:1 default wide.mkv")
    ffmpeg(f"{BEEP} -ar 8000 low.mp3")
    run(f"decode z.latent --vae DEMO --audio wide.mkv -o {output}")
    assert [(each["channel_layout"], each["disposition"]["default"]) for each in probe(output)["audio"]] == [
        ("6.1", 0),
        ("6.1", 1),
    ]
    assert "is encoded as" in run(f"decode z.latent --vae DEMO --audio low.mp3 -o {output}")


def test_a_sound_file_starts_with_the_latent(run):
    ffmpeg(f"{BEEP} score.wav")
    tvv.write_latent("z.latent", torch.zeros(1, 16, 6, 2, 2), tvv.ClipFacts(frame_rate=4, start_seconds=1))
    assert "ends 2.2 s before" in run("decode z.latent --vae DEMO --audio score.wav -o out.mov")
    assert beeps("out.mov") == pytest.approx([0.5], abs=0.001)
    assert "hold no sound" in run("decode z.latent --vae DEMO --audio score.wav -o out_%d.png")
    assert "also an input" in run("decode z.latent --vae DEMO --audio out.mov -o out.mov", status=1)
    run("decode z.latent --vae DEMO")
    assert "has no sound" in run("decode z.latent --vae DEMO --audio z.decoded.mp4 -o new.mp4", status=1)


@pytest.mark.parametrize(
    ("timecode", "frames", "expected"),
    [
        ("00:00:59;29", 1, "00:01:00;02"),
        ("00:09:59;29", 1, "00:10:00;00"),
        ("00:00:00;00", 107892, "01:00:00;00"),
        ("00:11:00;02", 0, "00:11:00;02"),
        ("23:59:59:29", 2, "00:00:00:01"),
    ],
)
def test_timecode_counts_as_smpte_does(timecode, frames, expected):
    rate = Fraction(30000, 1001)
    assert advanced(timecode, rate, frames / rate, rate) == expected


def test_the_name_picks_the_format(run):
    z = torch.randn(1, 16, 2, 2, 8, generator=torch.Generator().manual_seed(0)) * 4
    tvv.write_latent("z.latent", z)
    names = {"a.MP4": "h264", "a.h265.mp4": "hevc", "b.mp4 --format h265": "hevc", "a.mov": "prores", "a.mkv": "ffv1"}
    for name, codec in names.items():
        run(f"decode z.latent --vae DEMO -o {name}")
        assert seen(name.split()[0], "codec_name") == codec
    run("decode z.latent --vae DEMO --format exr")
    expected = (tvv.load(DEMO_VAE, "cpu").decode(z)[0].movedim(0, 3) + 1) / 2
    assert expected.max() > 1.01 and distance(pictures_in("z.decoded_%04d.exr"), expected) < 1e-4
    run("decode z.latent --vae DEMO -o shot/s.%04d.png --first-number 1001")
    assert sorted(path.name for path in Path("shot").iterdir()) == [f"s.{1001 + n}.png" for n in range(5)]
    assert "3 earlier pictures" in run("decode z.latent --vae DEMO -o shot/s.%04d.png --first-number 1001 --frames 2")
    Path("shot/s.1002.png").write_bytes(Path("a.mov").read_bytes())
    for line, message in {
        "-o shot/s.%04d.png --first-number 1001": "would be lost",
        "-o one.png": "needs a place for each frame's number",
        "-o a.mov --format ffv1": "End it in .mkv",
        "-o c.h265.mp4 --crop 0,0,48,16": "at least 64 x 16",
    }.items():
        assert message in run(f"decode z.latent --vae DEMO {line}", status=1)

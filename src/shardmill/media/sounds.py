"""Decodes sound files to one channel of float32, at one rate."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardmill.arrow.arrays import Array
from shardmill.limits import MAX_SOUND_SAMPLES, MAX_SOUND_SECONDS
from shardmill.media import CUT_OFF, EMPTY, BadMedia

_SIGNATURE = re.compile(
    rb"(RIF[FX]|RF64)....WAVE|riff\x2e\x91|fLaC|OggS|FORM....AIF[FC]|\.snd\0|caff\0|NIST_1A|ID3[\2-\4]"
    rb"|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]",
    re.S,
)
_NO_SOUND = {
    rb"....ftyp|\xff[\xf1\xf9]|\x1aE\xdf\xa3": (
        "is AAC, MP4 or WebM, which cannot be read\nConvert it to FLAC, for example with ffmpeg"
    ),
    rb"version https://git-lfs": "is a Git LFS pointer\nRun git lfs pull",
    rb"": "is no WAV, FLAC, MP3, Ogg or AIFF sound, or is damaged\nCheck the file",
}
# libsndfile reads what there is of a file that is shorter than it says, and only logs that.
_WRONG_SIZE = re.compile(r"(?im)^ *(?:riff|data|form|ssnd)(?: size)? *: (\d+) \(should be (\d+)\)")
_SLOPPY_BYTES = 64
"""Some programs count the header in."""
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes to a pipe cannot go back, and says at least this."""
_UNKNOWN_FRAMES = 1 << 62
_BLOCK_SAMPLES = 1 << 19
_LOUDEST = 16


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int

    @property
    def duration(self) -> float:
        return self.frames / self.rate


def is_sound(data: bytes) -> bool:
    """Going by its first bytes."""
    return bool(_SIGNATURE.match(data))


def header_of(data: bytes) -> Header:
    """A WAV, AIFF or Ogg file that is cut off shows here."""
    with _opened(data) as (sound, _):
        return Header(sound.frames, sound.samplerate, sound.channels)


def decode(data: bytes, rate: int) -> Array:
    """Averages the channels and resamples, a block at a time."""
    import soxr

    with _opened(data) as (sound, stream):
        header = Header(sound.frames, sound.samplerate, sound.channels)
        _check_length(header, rate)
        resampler = header.rate != rate and soxr.ResampleStream(header.rate, rate, 1)
        parts, frames, wanted = [], 0, max(_BLOCK_SAMPLES // header.channels, 1)
        while len(block := sound.read(min(wanted, header.frames - frames), "float32", True)):
            frames += len(block)
            if not np.abs(block).max() <= _LOUDEST:
                raise BadMedia(
                    "has samples that are NaN or far beyond ±1\nScale them, and save it again"
                )
            mono = functools.reduce(np.add, block.T) / np.float32(header.channels)
            parts.append(resampler.resample_chunk(mono) if resampler else mono)
        if sound.format == "MP3":
            _check_mp3(data, stream.tell(), frames < header.frames)
        elif frames < header.frames:
            raise BadMedia(CUT_OFF)
    if resampler:
        parts.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    samples = np.concatenate(parts or [np.zeros(0, np.float32)])
    return np.clip(samples, -1, 1, out=samples)


def _check_length(header: Header, rate: int) -> None:
    samples = max(header.frames * header.channels, header.duration * rate)
    if header.duration > MAX_SOUND_SECONDS or samples > MAX_SOUND_SAMPLES:
        raise BadMedia(
            f"lasts {header.duration:,.0f} seconds with {samples:,.0f} samples, and the limits are "
            f"{MAX_SOUND_SECONDS:,} and {MAX_SOUND_SAMPLES:,}\n"
            "Cut it into parts, or leave it out with a filter on duration"
        )


def _check_mp3(data: bytes, read: int, is_short: bool) -> None:
    """Without a frame that gives the length, libsndfile guesses one, and reads no further."""
    tag = 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[6:10]))
    first = data[tag if data.startswith(b"ID3") else 0 :][:64]
    if is_short and re.search(rb"Xing|Info", first):
        raise BadMedia(CUT_OFF)
    if is_sound(rest := data[read:]) and len(rest) > max(len(data) // 100, 4096):
        raise BadMedia(
            "is an MP3 that goes on beyond the length in its first frame\n"
            "Write it again, for example with ffmpeg -c copy"
        )


def _check_ogg(data: bytes) -> None:
    """A recorder may leave out the mark of the last page, but writes whole pages."""
    page = data[data.rfind(b"OggS\0") :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise BadMedia(CUT_OFF)
    if data.count(b"OggS\0\2") > 1:
        raise BadMedia("has several Ogg streams\nSave each as a file of its own")


@functools.cache
def _forward_reader() -> Any:
    import soundfile

    class ForwardReader(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Or it would seek after each block, which spoils the next frames of an MP3."""
            return False

    return ForwardReader


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, io.BytesIO]]:
    import soundfile

    if not data:
        raise BadMedia(EMPTY)
    refusal = BadMedia(next(why for mark, why in _NO_SOUND.items() if re.match(mark, data, re.S)))
    if not is_sound(data):
        raise refusal
    if data.startswith(b"OggS"):
        _check_ogg(data)
    try:
        with _forward_reader()(stream := io.BytesIO(data)) as sound:
            for said, found in _WRONG_SIZE.findall(sound.extra_info):
                if int(found) + _SLOPPY_BYTES < int(said) < _UNKNOWN_SIZE:
                    raise BadMedia(CUT_OFF)
            if not sound.frames:
                raise BadMedia("has no samples\nFetch the file again")
            if sound.frames > _UNKNOWN_FRAMES:
                raise BadMedia("does not say how long it is\nWrite it again, to a file and no pipe")
            yield sound, stream
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise BadMedia(f"is cut off or damaged ({cause})\nFetch the file again") from None

import io
import struct

import numpy as np
import pytest
import soundfile

from shardmill.media import BadMedia, sounds
from tests.media.files import sound_file, tone

pytestmark = pytest.mark.quick

FORMS = [
    *(("WAV", each, 44100) for each in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW")),
    *((each, None, 22050) for each in ("FLAC", "AIFF", "RF64", "W64", "AU", "MP3")),
    ("WAV", None, 8000),
    ("OGG", "VORBIS", 44100),
    ("OGG", "OPUS", 48000),
]


@pytest.mark.parametrize(("kind", "subtype", "rate"), FORMS)
def test_any_rate_gives_the_mean_of_the_channels(kind, subtype, rate):
    data = sound_file(np.stack([tone(440, 2, rate), tone(1000, 2, rate)], 1), rate, kind, subtype)
    assert sounds.header_of(data) == (2 * rate, rate, 2)
    found, expected = sounds.decode(data, 16000), (tone(440, 2, 16000) + tone(1000, 2, 16000)) / 2
    assert (found.dtype, found.shape) == (np.float32, (32000,))
    is_exact = kind not in ("MP3", "OGG") and subtype not in ("PCM_U8", "ULAW")
    np.testing.assert_allclose(found[800:-800], expected[800:-800], atol=1e-4 if is_exact else 0.04)


@pytest.mark.parametrize(("kind", "subtype", "rate"), FORMS)
def test_a_cut_file_is_refused(kind, subtype, rate):
    data = sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 2 * rate), rate, kind, subtype)
    for size in (0, 20, len(data) // 2, len(data) - 900):
        with pytest.raises(BadMedia, match=r"cut off|empty"):
            sounds.decode(data[:size], 16000)


def test_what_is_too_high_does_not_fold_back():
    assert (
        np.abs(sounds.decode(sound_file(tone(12000, 1, 48000), 48000), 16000)[500:-500]).max()
        < 1e-3
    )


def test_the_ringing_of_a_loud_sound_stays_within_one():
    square = np.sign(tone(300, 1, 44100)) * 0.999
    assert np.abs(sounds.decode(sound_file(square, 44100), 16000)).max() == 1


def test_blocks_leave_no_seams(monkeypatch):
    data = sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 50000), 16000, "MP3")
    monkeypatch.setattr(sounds, "_BLOCK_SAMPLES", 3001)
    np.testing.assert_allclose(
        sounds.decode(data, 16000), soundfile.read(io.BytesIO(data))[0].clip(-1, 1), atol=1e-6
    )


def test_a_wav_from_a_pipe_is_whole():
    data, unknown = sound_file(tone(440, 1, 16000), 16000), b"\xff" * 4
    assert len(sounds.decode(data[:4] + unknown + data[8:40] + unknown + data[44:], 16000)) == 16000


@pytest.mark.parametrize(
    ("kind", "why"), [("MP3", "goes on beyond"), ("OGG", "several Ogg streams")]
)
def test_two_files_end_to_end_do_not_lose_the_second(kind, why):
    data = sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 50000), 16000, kind)
    with pytest.raises(BadMedia, match=why):
        sounds.decode(data * 2, 16000)


def test_a_vast_sound_is_refused_by_its_header():
    data = bytearray(sound_file(tone(440, 1, 8000), 8000, "FLAC"))
    struct.pack_into(">I", data, 22, 8000 * 4000)
    assert sounds.header_of(bytes(data)).duration == 4000
    with pytest.raises(BadMedia, match="lasts 4,000 seconds"):
        sounds.decode(bytes(data), 16000)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (sound_file(np.zeros(0), 8000), "no samples"),
        (sound_file(np.full(9, np.nan), 8000, "WAV", "FLOAT"), "NaN"),
        (sound_file(np.full(9, 30000.0), 8000, "WAV", "FLOAT"), "beyond"),
        (b"\0\0\0\x20ftypM4A ", "ffmpeg"),
        (b"file_name,text", "is no WAV"),
    ],
    ids=range(5),
)
def test_what_is_no_usable_sound_is_named(data, why):
    with pytest.raises(BadMedia, match=why):
        sounds.decode(data, 16000)

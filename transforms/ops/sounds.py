"""Ops on sounds."""

from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.arrow.arrays import Array
from shardmill.arrow.types import is_sequence, tensor_type
from shardmill.errors import RecipeError
from shardmill.limits import MAX_SOUND_SAMPLES, MAX_SOUND_SECONDS
from shardmill.media import BadMedia, sounds, spectra
from shardmill.transforms.op import Given, ValueType
from shardmill.transforms.ops.media import MediaOp

Rate = Annotated[int, Field(strict=True, ge=1000, le=384_000)]
Samples = Annotated[int, Field(strict=True, ge=2, le=1 << 16)]

_SPEECH_RATE = 16_000
_WHISPER_DECADES = 8


class DecodeAudio(MediaOp):
    """Turns a file's bytes into float32 within ±1: the mean of the channels, at one rate."""

    name = "decode_audio"
    decodes = True

    rate: Rate = _SPEECH_RATE
    """Samples a second. soxr resamples, and filters out what is too high."""

    def result(self, given: Given) -> ValueType:
        self.require_files(given, "audio")
        return ValueType(pa.list_(pa.float32()), rate=self.rate)

    def change(self, value: bytes, given: Given) -> Array:
        return sounds.decode(value, self.rate)


class LogMel(MediaOp):
    """Turns samples into frames, each with the natural logarithm of the power in mel bands.

    There is a frame for each whole `hop`, and silence follows the sound.

    Frames are centred. `like` goes only with `bins`, `seconds` and `rate`.
    """

    name = "log_mel"
    note = "sounds were cut"

    like: Literal["whisper"] | None = None
    """Whisper's values: logarithms to base 10, at most 8 below the greatest, plus 4 and over 4."""
    bins: Annotated[int, Field(strict=True, ge=1, le=1024)] = 80
    """The number of bands."""

    seconds: Annotated[float, Field(gt=0, le=MAX_SOUND_SECONDS)] | None = None
    """Cuts each sound to this length or fills it with silence, so that all have one shape."""
    rate: Rate | None = None
    """That of the samples, if they do not come from `decode_audio`."""
    window: Samples = 400
    """The samples in a frame, under a Hann window."""
    hop: Samples = 160
    """The samples from one frame to the next."""
    fft: Samples | None = None
    """The length of the Fourier transform. By default that of the window."""
    low: Annotated[float, Field(ge=0)] = 0
    """The lowest frequency, in hertz."""
    high: Annotated[float, Field(gt=0)] | None = None
    """The highest frequency, in hertz. By default half the rate."""
    scale: spectra.Scale = "slaney"
    """Slaney's filters have equal areas, as librosa's do, and HTK's have equal heights."""
    floor: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-10
    """The least power."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        for key in self.options().keys() - {"like", "bins", "seconds", "rate"} if self.like else ():
            raise RecipeError("like: whisper sets this. Leave out one of the two.", (key,))
        if self.fft and self.fft < self.window:
            raise RecipeError("this must be at least the window.", ("fft",))
        return self

    def rate_of(self, given: Given) -> int:
        return given.type.rate or self.rate or (_SPEECH_RATE if self.like else 0)

    def result(self, given: Given) -> ValueType:
        kind, rate = given.type.kind, self.rate_of(given)
        if not (is_sequence(kind) and pa.types.is_floating(kind.value_type)):
            raise self.refusal("a list of floats", given, "Put decode_audio before it.")
        if not rate:
            raise RecipeError("log_mel must know the rate of these samples. Give it as rate.")
        for wanted in {self.rate or rate, _SPEECH_RATE if self.like else rate} - {rate}:
            problem = f"this log_mel is for {wanted:,} samples a second, but is given {rate:,}."
            raise RecipeError(f"{problem} Put decode_audio: {{rate: {wanted}}} before it.")
        if not self.low < (self.high or rate / 2) <= rate / 2:
            raise RecipeError(
                f"low must be below high, and high at most {rate / 2:g}, which is half the rate."
            )
        if self.seconds is None:
            return ValueType(pa.list_(pa.list_(pa.float32(), self.bins)))
        if not 0 < (frames := self._length(0, given) // self.hop) <= MAX_SOUND_SAMPLES // self.bins:
            raise RecipeError(f"seconds would give {frames:,} frames. Change it, or the hop.")
        return ValueType(tensor_type(pa.float32(), (frames, self.bins)))

    def _length(self, samples: int, given: Given) -> int:
        return samples if self.seconds is None else round(self.seconds * self.rate_of(given))

    def is_noted(self, value: Array, given: Given) -> bool:
        return len(value) > self._length(len(value), given)

    def change(self, value: Array, given: Given) -> Array:
        rate, fft, length = (
            self.rate_of(given),
            self.fft or self.window,
            self._length(len(value), given),
        )
        if not 0 < (frames := length // self.hop) <= MAX_SOUND_SAMPLES // self.bins:
            raise BadMedia(f"would have {frames:,} frames\nLeave it out with a filter on duration")
        if not np.isfinite(value).all():
            raise BadMedia("has samples that are NaN or infinite")
        samples = np.pad(value[:length], (0, max(length - len(value), 0) if self.seconds else fft))
        filters = spectra.mel_filters(
            rate, fft, self.bins, self.low, self.high or rate / 2, self.scale
        )
        power = np.maximum(
            spectra.mel_power(samples, filters, fft, self.window, self.hop), self.floor
        )
        if not self.like:
            return np.log(power[:frames])
        # The frames that reach from the silence into the sound count for the greatest value too.
        logs = np.log10(power[:-1])
        return (np.maximum(logs[:frames], logs.max() - _WHISPER_DECADES) + 4) / 4

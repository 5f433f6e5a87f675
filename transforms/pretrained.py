"""A pretrained tokenizer's files, from a folder or the Hugging Face Hub, and its encoder."""

import array
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.arrow.arrays import Ints, pooled
from shardmill.errors import RecipeError, StorageError, quote
from shardmill.transforms.ops.files import read_option_file

_TOKENIZER = "tokenizer.json"
_MARKS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LONG_TEXT = 64
"""From so many ids on, an array of them costs less than a list."""


@dataclass(frozen=True)
class ModelFiles:
    pretrained: str
    revision: str
    base: str

    @functools.cached_property
    def tokenizer(self) -> bytes:
        """The content of `tokenizer.json`."""
        if self._folder is None:
            return self._fetch(_TOKENIZER, is_needed=True) or b""
        is_folder = self._folder == storage.resolve(self.pretrained, self.base)
        path = os.path.join(self._folder, _TOKENIZER) if is_folder else self.pretrained
        return read_option_file(path, self.base, "pretrained")

    @functools.cached_property
    def encoder(self) -> "Encoder":
        data = self.tokenizer
        try:
            return encoder_of(without_truncation(data))
        # Before release 1, `tokenizers` raises a bare Exception.
        except Exception as error:
            problem = f"{quote(self.pretrained)} is not a usable tokenizer.json: {quote(error)}"
            raise RecipeError(problem, ("pretrained",)) from None

    def read(self, name: str) -> bytes | None:
        """A file that lies beside the tokenizer, if the model has it."""
        if self._folder is None:
            return self._fetch(name, is_needed=False)
        path = os.path.join(self._folder, name)
        return storage.read_bytes(path) if storage.is_file(path) else None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read(name) or b"{}"))
        except (ValueError, TypeError):
            problem = f"the model's {name} is damaged. Fetch it again."
            raise RecipeError(problem, ("pretrained",)) from None

    def special_tokens(self) -> dict[str, str]:
        """By name, such as `eos_token`. Older models name them in other files, or only by id."""
        found = {}
        for file in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
            settings = self.settings(file)
            for name in (f"{mark}_token" for mark in _MARKS):
                token, number = settings.get(name), settings.get(f"{name}_id")
                if token is None and type(number) is int and number >= 0:
                    token = self.encoder.token_of(number)
                if token and name not in found:
                    found[name] = token["content"] if isinstance(token, dict) else token
            if "eos_token" in found:
                break
        return found

    @functools.cached_property
    def _folder(self) -> str | None:
        """None for a name on the Hub."""
        name, path = self.pretrained, storage.resolve(self.pretrained, self.base)
        if storage.is_folder(path):
            return path
        looks_like_a_path = storage.is_url(name) or name.endswith(".json") or name[:1] in "./~"
        return os.path.dirname(path) if looks_like_a_path or storage.is_file(path) else None

    def _fetch(self, name: str, is_needed: bool) -> bytes | None:
        """Asks the Hub only if the file is not in the local cache."""
        import huggingface_hub as hub

        where = {"repo_id": self.pretrained, "filename": name, "revision": self.revision}
        try:
            cached = hub.try_to_load_from_cache(**where)
            if isinstance(cached, str):
                return storage.read_bytes(cached)
            is_known_to_lack = cached is not None and not is_needed
            return None if is_known_to_lack else storage.read_bytes(hub.hf_hub_download(**where))
        except Exception as error:
            if isinstance(error, hub.errors.EntryNotFoundError) and not is_needed:
                return None
            problem = (
                f"cannot fetch the tokenizer {quote(self.pretrained)} from the Hugging Face Hub "
                f"({type(error).__name__}). Check the name and the network, log in with "
                "`hf auth login` for a gated model, or give the path of a tokenizer.json."
            )
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, ValueError):
                raise RecipeError(problem, ("pretrained",)) from None
            raise StorageError(problem) from None


def without_truncation(data: bytes) -> bytes:
    settings = json.loads(data)
    if not settings.get("truncation"):
        return data
    return json.dumps(settings | {"truncation": None}, ensure_ascii=False).encode()


class Encoder:
    """Runs a `tokenizer.json`. Several threads may use it.

    It takes `tokenizers` before release 1 too, because `transformers` requires that.
    """

    def __init__(self, data: bytes) -> None:
        import tokenizers

        settings = json.loads(data)
        self.limit: int | None = (settings.get("truncation") or {}).get("max_length")
        self.added_tokens = {t["content"]: t["id"] for t in settings.get("added_tokens", ())}
        """Text is split at these before anything else is done with it."""
        # Padding would make a row depend on its batch.
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings | {"padding": None}))
        self._is_compiled = hasattr(tokenizer, "compile")
        self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer

    @functools.cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=0) + 1

    def token_of(self, number: int) -> str | None:
        return self._tokenizer.id_to_token(number)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_all(self, texts: Sequence[str], add_special_tokens: bool) -> tuple[Ints, Ints]:
        """The ids end to end, and how many each text has."""
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
        counts = np.fromiter(map(len, encodings), np.int64, len(encodings))
        if self._is_compiled and counts.sum() > _LONG_TEXT * len(counts):
            ids, start = pooled(counts.sum(), np.int64), 0
            for each, count in zip(encodings, counts.tolist(), strict=True):
                ids[start : (start := start + count)] = np.from_dlpack(each.ids_dlpack)
            return ids, counts
        listed = array.array("q")
        # With a list kept for each row, collecting garbage would double the time.
        for each in encodings:
            listed.fromlist(each.ids)
        return np.frombuffer(listed, np.int64), counts


encoder_of = functools.lru_cache(4)(Encoder)
"""Compiling takes most of a second."""

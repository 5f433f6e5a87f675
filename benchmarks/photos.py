"""Generates photos of ImageNet's usual sizes, in a folder for each class."""

import os
import shutil

import numpy as np
from PIL import Image

from benchmarks.measuring import WORK

CLASSES = 100
_SIZES = [(500, 375)] * 5 + [(500, 333)] * 2 + [(375, 500), (333, 500), (640, 480)]
# Detail at each scale, as a photo has it. At quality 95 the files then average about 100 kB.
_OCTAVES = {64: 45, 16: 22, 4: 14, 2: 9, 1: 6}
_SIDE = 3000


def _scene(random):
    scene = np.full((_SIDE, _SIDE, 3), 120, np.float32)
    for scale, strength in _OCTAVES.items():
        side, colour = _SIDE // scale + 1, 0.6 if scale > 4 else 0.2
        noise = random.normal(size=(side, side, 1)) + random.normal(0, colour, (side, side, 3))
        layer = Image.fromarray((noise * strength + 128).clip(0, 255).astype(np.uint8))
        scene += np.asarray(layer.resize((_SIDE, _SIDE), Image.BICUBIC)) - np.float32(128)
    return Image.fromarray(scene.clip(0, 255).astype(np.uint8))


def write_photos(count):
    folder = WORK / f"photos-{count}"
    if not folder.exists():
        random, partial = np.random.default_rng(0), WORK / "photos-partial"
        shutil.rmtree(partial, ignore_errors=True)
        scene = _scene(random)
        for number in range(count):
            width, height = _SIZES[random.integers(len(_SIZES))]
            left, top = random.integers(_SIDE - 640, size=2)
            path = partial / f"class{number % CLASSES:03}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            scene.crop((left, top, left + width, top + height)).save(path, quality=95)
        partial.rename(folder)
    return folder


def linked(folder, times):
    """So many times the photos, with no more disk."""
    larger = folder.with_name(f"{folder.name}-times-{times}")
    shutil.rmtree(larger, ignore_errors=True)
    for path in folder.glob("*/*"):
        (own := larger / path.parent.name).mkdir(parents=True, exist_ok=True)
        for number in range(times):
            os.link(path, own / f"{number}-{path.name}")
    return larger

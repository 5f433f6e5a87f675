"""Draws shapes as files of several formats and sizes, with a thumbnail and two broken ones."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

DATA = Path(__file__).parent / "data"
random = np.random.default_rng(0)


def draw(shape):
    width, height = random.integers(80, 120, 2)
    image = Image.fromarray(random.integers(0, 110, (height, width, 3), np.uint8))
    x, y, size = (
        *(np.array([width, height]) / 2 + random.integers(-8, 8, 2)),
        random.integers(20, 30),
    )
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(150, 256, 3).tolist())
    if shape == "ring":
        pen.circle((x, y), size, outline=colour, width=6)
    elif shape == "cross":
        pen.line([(x - size, y), (x + size, y), (x, y), (x, y - size), (x, y + size)], colour, 6)
    else:
        pen.regular_polygon((x, y, float(size)), 3, fill=colour)
    return image


for split, count in {"train": 150, "test": 30}.items():
    for shape in ("cross", "ring", "triangle"):
        (folder := DATA / split / shape).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            draw(shape).save(folder / f"{number}.{('jpg', 'JPG', 'png', 'webp')[number % 4]}")

rings = DATA / "train" / "ring"
draw("ring").resize((16, 16)).save(rings / "thumbnail.png")
(rings / "cut.jpg").write_bytes((rings / "0.jpg").read_bytes()[:1500])
(rings / "empty.jpg").write_bytes(b"")

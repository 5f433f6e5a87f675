"""Resizes and encodes a folder of photos with `datasets`, and prints each channel's statistics.

It goes through the photos once, and adds up each one's channels from Pillow's histogram.
"""

import io
import json
import sys

import datasets
import numpy as np
from PIL import Image, ImageOps

LEVELS = np.arange(256)


def prepare(batch):
    files, sums = [], []
    for each in batch["image"]:
        image = Image.open(each["path"])
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        width, height = (256 * side // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.BILINEAR)
        image.save(file := io.BytesIO(), "jpeg", quality=90)
        files.append(file.getvalue())
        left, top = (width - 224) // 2, (height - 224) // 2
        counts = np.reshape(image.crop((left, top, left + 224, top + 224)).histogram(), (3, 256))
        sums.append(np.concatenate([counts @ LEVELS, counts @ LEVELS**2]))
    return {"jpeg": files, "sums": sums}


if __name__ == "__main__":
    folder, output = sys.argv[1:]
    datasets.disable_progress_bars()
    photos = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=output)["train"]
    photos = photos.cast_column("image", datasets.Image(decode=False))
    photos = photos.map(prepare, batched=True, batch_size=100, num_proc=2, remove_columns="image")
    mean, square = (
        photos.with_format("numpy")["sums"][:].sum(0).reshape(2, 3) / len(photos) / 224**2
    )
    print(json.dumps({"mean": mean.tolist(), "std": np.sqrt(square - mean**2).tolist()}))

"""Trains a small classifier on random crops, and then asks it about one raw file."""

import runpy
from pathlib import Path

import keras
import numpy as np

import shardmill

HERE = Path(__file__).parent
keras.utils.set_random_seed(0)
runpy.run_path(str(HERE / "make_data.py"))
print(shardmill.build(HERE / "recipe.yaml").splits)

transform = shardmill.load_transform(HERE / "out")
(channels,) = transform.statistics("pixels")
print("mean of each channel:", np.round(channels["mean"], 1))

train = shardmill.open(HERE / "out").shuffle().decode_images("image", 40, crop="random", flip=True)
test = shardmill.open(HERE / "out", split="test").decode_images("image", 40)

classifier = keras.Sequential(
    [
        keras.Input((40, 40, 3)),
        keras.layers.Conv2D(16, 5, 2, activation="relu"),
        keras.layers.Conv2D(32, 5, 2, activation="relu"),
        keras.layers.GlobalMaxPooling2D(),
        keras.layers.Dense(transform.num_ids("label")),
    ]
)
# Batches are uint8, a quarter of the size of floats. The scaling runs where the model does.
image = keras.Input((40, 40, 3), dtype="uint8", name="image")
scaled = keras.layers.Normalization(mean=channels["mean"], variance=np.square(channels["std"]))(
    image
)
model = keras.Model({"image": image}, classifier(scaled))
model.compile(
    keras.optimizers.Adam(3e-3),
    keras.losses.SparseCategoricalCrossentropy(True),
    metrics=["accuracy"],
)
model.fit(train.batch(32).to_tf("label"), epochs=6, shuffle=False, verbose=0)
print(f"test accuracy: {model.evaluate(test.batch(32).to_tf('label'), verbose=0)[1]:.2f}")

photo = (HERE / "data/test/triangle/2.png").read_bytes()
pixels = transform({"image": [photo]}, ["pixels"])["pixels"]
print("the file shows a", transform.decode("label", np.argmax(classifier(pixels), -1))[0])

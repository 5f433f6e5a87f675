"""Guesses a user's next item from their last 50, and builds again a day later with the same ids."""

import os
import shutil
from pathlib import Path

import numpy as np

import shardmill

os.chdir(Path(__file__).parent)
for made in ("data", "out"):
    shutil.rmtree(made, ignore_errors=True)
Path("data").mkdir()


def write(name, **columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(f"data/{name}.csv", rows, "%s", ",", header=",".join(columns), comments="")


# Each user mostly keeps to one of ten genres, which have ten items each.
random, users, items = np.random.default_rng(0), np.arange(300), np.arange(1000, 1100)
write("users", user_id=users, age=random.integers(18, 80, len(users)))
write("items", item_id=items, genre=[f"genre {item % 10}" for item in items])
for day in range(20):
    who = random.choice(users, 1000)
    genres = np.where(random.random(1000) < 0.9, who % 10, random.integers(0, 10, 1000))
    chosen = 1000 + 10 * random.integers(0, 10, 1000) + genres
    seconds = 1717200000 + day * 86400 + random.integers(0, 86400, 1000)
    write(f"events-{day}", user_id=who, item_id=chosen, seconds=seconds)

shardmill.build("recipe.yaml")
transform = shardmill.load_transform("out/events")

import keras  # noqa: E402 - shardmill imports TensorFlow first, without its log lines

keras.utils.set_random_seed(0)
layers, ids = keras.layers, transform.num_ids("item")
inputs = {
    "history": keras.Input((None,), dtype="int64", name="history"),
    "last_genre": keras.Input((), dtype="int64", name="last_genre"),
    "age": keras.Input((1,), name="age"),
}
taste = layers.GlobalAveragePooling1D()(
    layers.Embedding(ids, 16, mask_zero=True)(inputs["history"])
)
mood = layers.Embedding(transform.num_ids("last_genre"), 4)(inputs["last_genre"])
model = keras.Model(
    inputs, layers.Dense(ids, "softmax")(layers.concatenate([taste, mood, inputs["age"]]))
)
hits = keras.metrics.SparseTopKCategoricalAccuracy(10)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=[hits])
train = shardmill.open("out/events").shuffle(seed=0).repeat(3).batch(256)
model.fit(train.to_tf(label="item"), shuffle=False, verbose=0)
last_days = shardmill.open("out/events", "eval").batch(256)
share = model.evaluate(last_days.to_tf(label="item"), verbose=0)[1]
print(f"The next item is among ten guesses: {share:.0%}")

# A day later there is a new item, and train reaches further.
write("events-20", user_id=[7, 7], item_id=[2000, 2000], seconds=[1718928000, 1718928060])
shardmill.build("recipe.yaml", overrides={"split.before.train": "2024-06-22"}, overwrite=True)
today, tomorrow = (
    transform.vocabulary("item"),
    shardmill.load_transform("out/events").vocabulary("item"),
)
print(f"Ids kept: {tomorrow[: len(today)] == today}. New items: {tomorrow[len(today) :]}")

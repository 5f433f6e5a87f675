"""Learns which payments are fraud from three tables, and then scores raw requests."""

import os
from pathlib import Path

import numpy as np

import shardmill

os.chdir(Path(__file__).parent)
Path("data").mkdir(exist_ok=True)


def write(name, **columns):
    rows = np.column_stack([np.asarray(each).astype(str) for each in columns.values()])
    np.savetxt(f"data/{name}.csv", rows, "%s", ",", header=",".join(columns), comments="")


random, start, count = np.random.default_rng(0), np.datetime64("2024-01-01"), 20_000
write("customers", customer=np.arange(500), opened=start - random.integers(1, 900, 500))
# Each item's price doubles on 1 February.
prices = np.arange(10, 60)
write(
    "prices",
    item=np.tile(np.arange(50), 2),
    since=np.repeat([start, start + 31], 50),
    price=[*prices, *2 * prices],
)
# Fraud pays far more than the price, and is common in a few shops.
item, shop = random.integers(0, 50, count), random.integers(0, 100, count)
paid = start + random.integers(0, 60 * 86400, count).astype("timedelta64[s]")
fraud = random.random(count) < np.where(shop < 5, 0.5, 0.02)
amount = prices[item] * (1 + (paid >= start + 31)) * random.lognormal(0.5 * fraud, 0.15)
write(
    "payments",
    customer=random.integers(0, 500, count),
    shop=shop,
    item=item,
    paid=paid,
    amount=amount.round(2),
    fraud=fraud.astype(int),
)

shardmill.build("recipe.yaml")
transform = shardmill.load_transform("out/payments")

import keras  # noqa: E402 - shardmill imports TensorFlow first, without its log lines

keras.utils.set_random_seed(0)
widths = {"numbers": 4, "shop_risk": 1, "shop_share": 1}
inputs = {name: keras.Input((width,), name=name) for name, width in widths.items()}
model = keras.Model(
    inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.concatenate(list(inputs.values())))
)
model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["auc"])
train = shardmill.open("out/payments").shuffle(seed=0).repeat(4).batch(256)
model.fit(train.to_tf(label="fraud"), shuffle=False, verbose=0)
later = shardmill.open("out/payments", "eval").batch(256)
area = model.evaluate(later.to_tf(label="fraud"), verbose=0)[1]
print(f"Area under the curve on later payments: {area:.2f}")

# The transform joins and derives by itself. The caller keeps the customer's week.
request = {
    "customer": [7],
    "shop": [3],
    "item": [10],
    "amount": [40.0],
    "week_count": [4],
    "week_mean": [45.0],
}
for day in ("2024-01-20", "2024-02-20"):
    risk = model.predict(transform(request | {"paid": [day]}), verbose=0)[0, 0]
    print(f"40.00 for item 10 on {day}: {'fraud' if risk > 0.5 else 'fine'}")

"""Forecasts each meter's next hour from its last 24, and turns the forecasts back into watts."""

import os
from pathlib import Path

import numpy as np

import shardmill

os.chdir(Path(__file__).parent)
Path("data").mkdir(exist_ok=True)

# Twenty meters of very different sizes, with some hours missing, in no order.
random = np.random.default_rng(0)
meters, hours = (each.ravel() for each in np.meshgrid(np.arange(20), np.arange(30 * 24)))
wave = 1 + 0.4 * np.sin((hours + meters) / 24 * 2 * np.pi)
loads = 10 * 1.4**meters * wave * random.normal(1, 0.02, len(hours))
times = np.datetime64("2024-01-01T00:00:00") + hours * 3600
rows = np.column_stack([meters.astype(str), times.astype(str), loads.round(2).astype(str)])
for number, part in enumerate(np.array_split(random.permutation(rows)[100:], 5)):
    np.savetxt(
        f"data/readings-{number}.csv", part, "%s", ",", header="meter,hour,load", comments=""
    )

shardmill.build("recipe.yaml")


def whole(split):
    rows = shardmill.open("out/meters", split)
    return next(iter(rows.batch(len(rows))))


train, later = whole("train"), whole("eval")
weights = np.linalg.lstsq(train["past"], train["next"])[0]
watts = shardmill.load_transform("out/meters").inverse("next", later["past"] @ weights, later)
print(
    f"{len(watts):,} forecasts are off by {np.mean(abs(watts / later['load'] - 1)):.0%} on average"
)

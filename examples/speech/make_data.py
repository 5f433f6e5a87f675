"""Writes tunes in several formats and rates. The names of their notes stand in for transcripts."""

import csv
from pathlib import Path

import numpy as np
import soundfile

DATA = Path(__file__).parent / "data"
NOTES = {"do": 523, "re": 587, "mi": 659, "fa": 698, "sol": 784, "la": 880, "ti": 988}
FORMS = [
    ("wav", 44100, 2),
    ("flac", 16000, 1),
    ("mp3", 22050, 1),
    ("ogg", 48000, 2),
    ("wav", 8000, 1),
]
random = np.random.default_rng(0)

(DATA / "clips").mkdir(parents=True, exist_ok=True)
with (DATA / "transcripts.csv").open("w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["file_name", "text"])
    for number in range(200):
        ending, rate, channels = FORMS[number % len(FORMS)]
        words, parts = random.choice(list(NOTES), random.integers(2, 8)), []
        for word in words:
            time = np.arange(int(rate * random.uniform(0.12, 0.2))) / rate
            parts += [
                np.sin(2 * np.pi * NOTES[word] * time) * np.hanning(len(time)),
                np.zeros(rate // 20),
            ]
        tune = 0.5 * np.concatenate(parts)
        noise = random.normal(0, 0.005, (len(tune), channels))
        soundfile.write(DATA / "clips" / f"{number}.{ending}", tune[:, None] + noise, rate)
        table.writerow([f"{number}.{ending}", " ".join(words).capitalize()])

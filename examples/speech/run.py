"""Trains a small CTC model on batches of similar length, and transcribes one raw file."""

import runpy
from pathlib import Path

import torch

import shardmill

HERE = Path(__file__).parent
torch.manual_seed(0)
runpy.run_path(str(HERE / "make_data.py"))
print(shardmill.build(HERE / "recipe.yaml").splits)

transform = shardmill.load_transform(HERE / "out")
batches = (
    shardmill.open(HERE / "out").shuffle().bucket_by_length("frames", 16, masks=True).repeat(25)
)

STRIDE = 4
model = torch.nn.Sequential(
    torch.nn.Conv1d(80, 64, 9, STRIDE, padding=4),
    torch.nn.ReLU(),
    torch.nn.Conv1d(64, transform.num_ids("tokens"), 3, padding=1),
    torch.nn.LogSoftmax(1),
)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for batch in batches.to_torch():
    scores = model(batch["frames"].transpose(1, 2)).permute(2, 0, 1)
    steps = (batch["frames_mask"].sum(1) - 1) // STRIDE + 1
    # The id 0 is padding, and so can be CTC's blank.
    loss = torch.nn.functional.ctc_loss(scores, batch["tokens"], steps, batch["tokens_mask"].sum(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

sound = (HERE / "data/clips/2.mp3").read_bytes()
frames = torch.from_numpy(transform({"audio": [sound]}, ["frames"])["frames"])
ids = model(frames.transpose(1, 2))[0].argmax(0).unique_consecutive()
print("heard:", " ".join(transform.decode("tokens", ids[ids > 0].tolist())))

"""Trains a tiny PyTorch model on packed conversations, and asks it a question."""

import json
import os
import random
from pathlib import Path

import torch

import shardmill

os.chdir(Path(__file__).parent)

random.seed(0)
GOODS = {"miller": "Flour", "baker": "Bread", "weaver": "Cloth", "smith": "Nails"}


def conversation():
    messages = [{"role": "system", "content": "Be brief."}]
    for maker in random.sample(list(GOODS), random.randint(1, 3)):
        messages.append({"role": "user", "content": f"What comes from the {maker}?"})
        messages.append({"role": "assistant", "content": f"{GOODS[maker]}."})
    return json.dumps({"messages": messages}) + "\n"


Path("data").mkdir(exist_ok=True)
Path("data/chats.jsonl").write_text("".join(conversation() for _ in range(1000)))
shardmill.build("recipe.yaml")
transform = shardmill.load_transform("out/chats")


class Model(torch.nn.Module):
    def __init__(self, ids, width=32):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(ids, width), torch.nn.Embedding(128, width)
        self.heads, self.scores = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, ids)

    def forward(self, input_ids, position_ids, attention_mask):
        x = self.tokens(input_ids) + self.positions(position_ids)
        attend = torch.nn.functional.scaled_dot_product_attention
        return x + attend(*self.heads(x).chunk(3, -1), attention_mask)


torch.manual_seed(0)
model = Model(transform.num_ids("tokens"))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
batches = shardmill.open("out/chats").shuffle(seed=0).repeat().batch(4).take(200).next_tokens()
for inputs, labels in batches.to_torch(label="labels"):
    # Most tokens have no label, so only the others are scored.
    scores = model.scores(model(**inputs)[labels >= 0])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(scores, labels[labels >= 0]).backward()
    optimizer.step()

asked = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What comes from the baker?"},
]
ids = transform({"messages": [asked]}, add_generation_prompt=True)["tokens"][0].tolist()
answer = []
while len(answer) < 9 and "<|im_end|>" not in answer:
    mask = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
    last = model(torch.tensor(ids), torch.arange(len(ids)), mask)[-1]
    ids.append(int(model.scores(last).argmax()))
    answer += transform.decode("tokens", ids[-1:])
print(asked[-1]["content"], "".join(answer))

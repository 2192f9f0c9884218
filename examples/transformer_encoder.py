"""Give torch's own nn.TransformerEncoder a sense of order, and teach it who did what to whom."""

import torch
from torch import nn

import posenc

# Sentences such as "lion chases wolf": one of 8 cats, one of 4 verbs, one of 8 dogs. Each comes with its reversal.
torch.manual_seed(0)
triples = (posenc.positions.grid(8, 4, 8) + torch.tensor([0, 8, 12]))[torch.randperm(256)]
sentences = torch.stack((triples, triples.flip(1)), 1).flatten(0, 1)
dog_did_it = torch.arange(512) % 2
training, held_out = slice(384), slice(384, None)

for name, encoding in {"none": None, "rotary": posenc.Rotary(head_dim=8)}.items():
    layer = nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 32), nn.TransformerEncoder(layer, num_layers=1), nn.Linear(32, 2))
    if encoding is not None:
        posenc.attach(model, encoding)  # the only change

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sentences[training]).mean(1), dog_did_it[training]).backward()
        optimizer.step()

    with torch.no_grad():
        answers = model.eval()(sentences[held_out]).mean(1).argmax(-1)
    print(f"{name}: {(answers == dog_did_it[held_out]).float().mean():.0%} of held-out sentences right")

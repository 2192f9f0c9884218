"""Give torch's own nn.TransformerEncoder a sense of order."""

import torch
from torch import nn

import posenc

torch.manual_seed(0)
embedding = nn.Embedding(3, 64)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, nhead=4, batch_first=True), num_layers=2).eval()
lion, kills, tiger = range(3)
sentences = torch.tensor([[lion, kills, tiger], [tiger, kills, lion]])

moved = {}
for name, pe in {"none": posenc.Encoding(), "sinusoidal": posenc.Sinusoidal(64)}.items():
    with torch.no_grad():
        vectors = encoder(pe.embed(embedding(sentences)))
    moved[name] = (vectors[0, 0] - vectors[1, 2]).norm().item()
    print(f'{name}: the vector of "lion" moves by {moved[name]:.6f}')

assert moved["none"] < 1e-4 < moved["sinusoidal"]

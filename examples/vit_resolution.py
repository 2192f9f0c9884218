"""Train a tiny ViT on 16 x 16 images to say which half holds a bright spot, then move it to 24 x 40."""

import torch
from torch import nn

import posenc

PATCH, DIM = 4, 32


class TinyViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, DIM, PATCH, stride=PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, DIM))
        self.pe = posenc.LearnedGrid((4, 4), DIM, prefix_tokens=1)
        self.layer = nn.TransformerEncoderLayer(DIM, 4, 64, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(DIM, 2)

    def forward(self, images):
        patches = self.patches(images)
        x = torch.cat((self.class_token.expand(len(images), -1, -1), patches.flatten(2).mT), 1)
        return self.head(self.layer(self.pe.resized(patches.shape[2:])(x))[:, 0])


def spots(count, height, width):
    """Images with one bright patch, and whether it is in the right half."""
    rows, columns = height // PATCH, width // PATCH
    cell = torch.randint(rows * columns, (count,))
    images = nn.functional.one_hot(cell, rows * columns).view(count, 1, rows, columns).float()
    return nn.functional.interpolate(images, (height, width)), (cell % columns >= columns // 2).long()


def train(steps, *size):
    for _ in range(steps):
        images, labels = spots(64, *size)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def score(when, *size):
    images, labels = spots(500, *size)
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"{size[0]} x {size[1]}, {when}: {accuracy:.0%} right")
    return accuracy


torch.manual_seed(0)
model = TinyViT()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
train(150, 16, 16)
assert score("as trained", 16, 16) > 0.9
score("table resized", 24, 40)
train(50, 24, 40)  # the gradient reaches the 4 x 4 table through the resizing
assert score("after 50 steps at that size", 24, 40) > 0.9

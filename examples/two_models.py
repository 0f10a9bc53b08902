"""Two different models infer from one input, on a GPU each if there are two."""

import torch
from torch import nn

import covey


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows, self.head = nn.GRU(28, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.rows(images[:, 0])[1][0])


looker = nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(392, 10))

fleet = covey.Fleet([looker, Reader()], devices="cuda" if torch.cuda.is_available() else None)
outputs = fleet.predict(torch.rand(1000, 1, 28, 28), batch_size=256)

print(f"[models, rows, classes] = {list(outputs.shape)}")
print(fleet.explain())

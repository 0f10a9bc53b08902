"""Federated averaging: clients with unequal shards train, and then all take the weighted mean."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
sizes = [400, 310, 250, 170, 120, 75, 50, 25]
shards = list(zip(x[:1400].split(sizes), y[:1400].split(sizes), strict=True))
weights = torch.tensor(sizes) / sum(sizes)

clients = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in shards]
optimizers = [torch.optim.SGD(client.parameters(), lr=0.3) for client in clients]
fleet = covey.Fleet(clients, optimizers, nn.CrossEntropyLoss())

shared = clients[0].state_dict()
for number in range(1, args.rounds + 1):
    for client in clients:
        client.load_state_dict(shared)
    fleet.fit(covey.each(shards), epochs=2, batch_size=16)
    states = [client.state_dict() for client in clients]
    shared = {k: torch.stack([state[k] for state in states], -1) @ weights for k in shared}

    clients[0].load_state_dict(shared)
    accuracy = fleet[0].evaluate((x[1400:], y[1400:]))["accuracy"].item()
    print(f"round {number}: {accuracy:.1%}")

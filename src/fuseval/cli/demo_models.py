"""The demo's data and models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def burgers(count: int, leads: int = 1) -> Tensor:
    """`(count, 1 + leads, 1, 64)`: random periodic states, and what `u_t + u u_x = viscosity u_xx` makes of them."""
    points = 64
    viscosity = 0.04
    duration = 0.6
    steps = 150
    k = torch.arange(points // 2 + 1.0)
    modes = torch.randn(count, 1, len(k), dtype=torch.cfloat) * ((k > 0) & (k < 5)) * 0.35 * points / k.clamp(min=1)
    states = [torch.fft.irfft(modes)]
    dt = duration / steps
    for step in range(1, steps + 1):  # Euler on the advection, with the diffusion solved exactly
        advection = 0.5j * k * torch.fft.rfft(torch.fft.irfft(modes) ** 2)
        modes = (modes - dt * advection) * torch.exp(-viscosity * k**2 * dt)
        if step % (steps // leads) == 0:
            states.append(torch.fft.irfft(modes))
    return torch.stack(states, 1)


def stepper() -> nn.Module:
    """From a state to its change over one lead."""
    width = 24

    def convolution(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv1d(inputs, outputs, 5, padding=2, padding_mode="circular")

    return nn.Sequential(convolution(1, width), nn.SiLU(), convolution(width, width), nn.SiLU(), convolution(width, 1))


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = 32
        blocks = 4
        self.halo = 8
        self.lift = nn.Conv1d(2, width, 7, padding=3)
        self.out = nn.Conv1d(width, 1, 3, padding=1)
        self.time = nn.Sequential(nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 2 * blocks * width))
        self.blocks = nn.ModuleList(nn.Conv1d(width, width, 5, padding=2) for _ in range(blocks))

    def forward(self, x: Tensor, condition: Tensor, t: Tensor) -> Tensor:
        h = torch.cat([x, condition], 1)
        h = self.lift(torch.cat([h[..., -self.halo :], h, h[..., : self.halo]], -1))  # the domain is periodic
        films = self.time(4 * t[:, None] - 2).view(len(t), len(self.blocks), 2, -1, 1).unbind(1)
        for block, film in zip(self.blocks, films, strict=True):
            h = h + block(nn.functional.silu(h * (1 + film[:, 0]) + film[:, 1]))
        # The straight path from x to the state that the network expects, slowed just before it arrives.
        return (self.out(h)[..., self.halo : -self.halo] - x) / (1 - t).clamp(min=0.05)[:, None, None]


def _energy_and_forces(
    batch: dict[str, Any], pair: Callable[[Tensor, Tensor], Tensor], training: bool
) -> dict[str, Tensor]:
    """From `pair(distance, silver atoms in the pair)`."""
    positions = batch["pos"].detach().requires_grad_()
    (i, j) = batch["edge_index"]
    silver = (batch["atomic_numbers"] == 47).float()
    pairs = pair((positions[i] - positions[j]).norm(dim=1), silver[i] + silver[j]) / 2
    energy = pairs.new_zeros(len(batch["n_atoms"])).index_add(0, batch["batch"][i], pairs)
    return {"energy": energy, "forces": -torch.autograd.grad(energy.sum(), positions, create_graph=training)[0]}


def _morse(distance: Tensor, silver: Tensor) -> Tensor:
    return 0.34 * ((1 - torch.exp(-1.4 * (distance - 2.6 - 0.15 * silver))) ** 2 - 1)


def clusters(count: int) -> dict[str, Any]:
    """A labelled batch of jittered clusters of 4 to 18 atoms, in eV and Å."""
    sizes = torch.randint(4, 19, (count,))
    hot = torch.rand(count) < 0.5
    owner = torch.repeat_interleave(sizes)
    sites = torch.cartesian_prod(*[torch.arange(3.0)] * 3)
    jitter = torch.randn(len(owner), 3) * torch.where(hot, 0.16, 0.05)[owner, None]
    batch = {
        "pos": 2.8 * torch.cat([sites[:size] for size in sizes]) + jitter,
        "atomic_numbers": torch.where(torch.rand(len(owner)) < 0.5, 29, 47),
        "batch": owner,
        "n_atoms": sizes,
        "edge_index": (owner[:, None] == owner).fill_diagonal_(False).nonzero().T,
        "kind": ["hot" if flag else "cold" for flag in hot],
    }
    return batch | {name: value.detach() for name, value in _energy_and_forces(batch, _morse, False).items()}


class PairPotential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        def pair(distance: Tensor, silver: Tensor) -> Tensor:
            nearness = torch.exp(2.8 - distance)
            return nearness * self.network(torch.stack([nearness, silver - 1], 1))[:, 0]

        return _energy_and_forces(batch, pair, self.training)

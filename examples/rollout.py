"""Train a surrogate on single time steps, and validate it over twelve after every epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from fuseval import RolloutEvaluator


def trajectories(count, steps, viscosity):
    """A toy problem, `(count, steps, 1, 16, 16)`: a field drifts across a periodic square, and diffuses."""
    k = torch.fft.fftfreq(16, 1 / 16)
    squared = k[:, None] ** 2 + k**2
    modes = torch.fft.fft2(torch.randn(count, 1, 1, 16, 16)) * (squared < 10)
    time = torch.arange(steps).view(-1, 1, 1, 1)
    return 3 * torch.fft.ifft2(modes * torch.exp(-time * (0.2j * k + viscosity * squared))).real


def loader(count, leads, **options):
    samples = [
        {"input": states[:1], "target": states[1:], "viscosity": viscosity}
        for viscosity in (0.005, 0.02)
        for states in trajectories(count // 2, 1 + leads, viscosity)
    ]
    return DataLoader(samples, 16, **options)


class Stepper(nn.Module):
    """Predicts the change over one step."""

    def __init__(self):
        super().__init__()
        self.stencils = nn.Conv2d(1, 2, 3, padding=1, padding_mode="circular", bias=False)

    def forward(self, state, viscosity):
        drift, diffusion = self.stencils(state).chunk(2, 1)
        return drift + 50 * viscosity.view(-1, 1, 1, 1).float() * diffusion


torch.manual_seed(0)
model = Stepper()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
training = loader(512, leads=1, shuffle=True)
evaluator = RolloutEvaluator(
    model,
    loader(32, leads=12),
    call=lambda model, history, constants: model(history[:, -1], constants),
    constant_key="viscosity",
    increments=True,
    metrics=["vrmse"],
    threshold=0.2,
    groups="viscosity",
)
for epoch in range(5):
    for batch in training:
        state = batch["input"][:, -1]
        optimizer.zero_grad()
        nn.functional.mse_loss(state + model(state, batch["viscosity"]), batch["target"][:, 0]).backward()
        optimizer.step()
    print(epoch, evaluator())
print(evaluator.report())

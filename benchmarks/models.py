"""Velocity models of the kinds that flowpde does not ship. Like its own, they take flat fields and a (B, 1) time."""

import torch
from torch import nn
from torch.nn import functional as F


class Transformer(nn.Module):
    """Four encoder layers over 32 patches of a 1-D field."""

    def __init__(self, size=256, width=128):
        super().__init__()
        self.embed = nn.Linear(2 * size // 32, width)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.position = nn.Parameter(0.02 * torch.randn(32, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4))
        )
        self.out = nn.Linear(width, size // 32)

    def forward(self, x, condition, t):
        patches = torch.cat([x.view(len(x), 32, -1), condition.view(len(x), 32, -1)], -1)
        tokens = self.embed(patches) + self.position + self.time(t)[:, None]
        return self.out(self.layers(tokens)).flatten(1)


class FNO(nn.Module):
    """A 2-D Fourier neural operator."""

    def __init__(self, size=32, width=24, modes=8):
        super().__init__()
        self.size, self.modes = size, modes
        self.lift, self.project = nn.Conv2d(3, width, 1), nn.Conv2d(width, 1, 1)
        self.skips = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(4))
        self.filters = nn.Parameter(torch.randn(4, width, width, modes, modes, dtype=torch.cfloat) / width)

    def forward(self, x, condition, t):
        h = torch.stack([x, condition, t.expand_as(x)], 1).unflatten(2, (self.size, self.size))
        h, m = self.lift(h), self.modes
        for skip, weight in zip(self.skips, self.filters, strict=True):
            spectrum = torch.fft.rfft2(h)
            kept = torch.zeros_like(spectrum)
            kept[..., :m, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :m, :m], weight)
            h = F.gelu(torch.fft.irfft2(kept, s=h.shape[-2:]) + skip(h))
        return self.project(h).flatten(1)


class FiLM(nn.Module):
    """Residual convolutions on a periodic grid, each scaled and shifted by the time."""

    def __init__(self, grid, width, depth):
        super().__init__()
        kind, self.grid = getattr(nn, f"Conv{len(grid)}d"), grid
        widths = [(2, width), *[(width, width)] * depth, (width, 1)]
        self.layers = nn.ModuleList(kind(*pair, 3, padding=1, padding_mode="circular") for pair in widths)
        self.time = nn.Sequential(nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 2 * width * depth))

    def forward(self, x, condition, t):
        lift, *blocks, project = self.layers
        h = lift(torch.stack([x, condition], 1).unflatten(2, self.grid))
        films = self.time(t).view(len(x), len(blocks), 2, -1, *[1] * len(self.grid)).unbind(1)
        for block, film in zip(blocks, films, strict=True):
            h = h + F.gelu(block(h) * (1 + film[:, 0]) + film[:, 1])
        return project(h).flatten(1)


class DiT(nn.Module):
    """A diffusion transformer with adaptive layer norm, over the 4 × 4 patches of a 32 × 32 field."""

    def __init__(self, width=128, depth=4):
        super().__init__()
        self.width = width
        self.embed, self.out = nn.Conv2d(2, width, 4, stride=4), nn.Linear(width, 16)
        self.position = nn.Parameter(0.02 * torch.randn(64, width))
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU())
        shapes = [(1, 6), (1, 3), (1, 1), (1, 4), (4, 1)]
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(a * width, b * width) for a, b in shapes) for _ in range(depth)
        )

    def forward(self, x, condition, t):
        h = self.embed(torch.stack([x, condition], 1).unflatten(2, (32, 32))).flatten(2).transpose(1, 2) + self.position
        time = self.time(t)[:, None]
        for modulation, qkv, mix, up, down in self.blocks:
            scale, shift, gate = modulation(time).unflatten(-1, (3, 2, -1)).movedim((-3, -2), (0, 1))
            heads = qkv(F.layer_norm(h, [self.width]) * (1 + scale[0]) + shift[0]).unflatten(-1, (3, 4, -1))
            attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            h = h + gate[0] * mix(attended.transpose(1, 2).flatten(2))
            hidden = up(F.layer_norm(h, [self.width]) * (1 + scale[1]) + shift[1])
            h = h + gate[1] * down(F.gelu(hidden, approximate="tanh"))
        return self.out(h).flatten(1)

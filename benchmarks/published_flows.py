"""Small configurations of other packages' own networks, as velocity fields on 32 × 32 grids.

Each builder returns a model and `call(model, x, condition, t)`. They import their packages, so that any subset can
be installed.
"""

import torch

SIZE = 32


def stacked(x, condition, t):
    return torch.cat([x, condition, t.view(-1, 1, 1, 1).expand_as(x)], 1)


def on_channels(model, x, condition, t):
    return model(stacked(x, condition, t))


def diffusers_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = UNet2DModel(SIZE, 2, 1, block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, **blocks)
    return model, lambda model, x, condition, t: model(torch.cat([x, condition], 1), 1000 * t).sample


def diffusers_dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(4, 32, 2, 1, num_layers=4, sample_size=SIZE, patch_size=4, num_embeds_ada_norm=10)
    return model, lambda model, x, c, t: model(torch.cat([x, c], 1), 1000 * t, torch.zeros_like(t).long()).sample


def torchcfm_unet():
    from torchcfm.models.unet.unet import UNetModel

    model = UNetModel(SIZE, 2, 32, 1, 1, attention_resolutions=(4,), channel_mult=(1, 2, 2), num_heads=4)
    return model, lambda model, x, condition, t: model(t, torch.cat([x, condition], 1))


def neuralop_fno():
    from neuralop.models import FNO

    return FNO((12, 12), 3, 1, 32), on_channels


def neuralop_uno():
    from neuralop.models import UNO

    scalings = [[1, 1], [0.5, 0.5], [1, 1], [2, 2], [1, 1]]
    widths = [16, 32, 32, 32, 16]
    options = {"uno_out_channels": widths, "uno_n_modes": [[8, 8]] * 5, "uno_scalings": scalings}
    return UNO(3, 1, 16, 64, 64, n_layers=5, channel_mlp_skip="linear", **options), on_channels


def neuralop_gino():
    from neuralop.models import GINO

    def grid(size):
        return torch.stack(torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij"), -1)[None]

    radii = {"in_gno_radius": 0.06, "out_gno_radius": 0.1, "gno_use_open3d": False, "gno_use_torch_scatter": False}
    widths = {"in_gno_channel_mlp_hidden_layers": [32], "out_gno_channel_mlp_hidden_layers": [32]}
    model = GINO(
        3, 1, gno_coord_dim=2, fno_in_channels=3, fno_n_modes=(8, 8), fno_hidden_channels=32, **radii, **widths
    )
    points = grid(SIZE).flatten(1, 2)
    latent = grid(16)

    def call(model, x, condition, t):
        return model(points, latent, points, x=stacked(x, condition, t).flatten(2).mT).mT.reshape(x.shape)

    return model, call


def well_convnext():
    from the_well.benchmark.models import UNetConvNext

    return UNetConvNext(3, 1, 2, (SIZE, SIZE), stages=2, init_features=32), on_channels


def well_avit():
    from the_well.benchmark.models import AViT

    return AViT(3, 1, 2, (2 * SIZE, 2 * SIZE), hidden_dim=96, num_heads=4, processor_blocks=4), _on_a_finer_grid


def _on_a_finer_grid(model, x, condition, t):
    """AViT takes channels last, in patches that are 16 wide."""
    fine = torch.nn.functional.interpolate(stacked(x, condition, t), scale_factor=2)
    return model(fine.movedim(1, -1))[:, ::2, ::2].movedim(-1, 1)


def nemo_afno():
    from physicsnemo.models.afno import AFNO

    return AFNO([SIZE, SIZE], 3, 1, patch_size=[2, 2], embed_dim=64, depth=4, num_blocks=4), on_channels


def nemo_song_unet():
    from physicsnemo.models.diffusion_unets import SongUNet

    model = SongUNet(SIZE, 2, 1, model_channels=32, channel_mult=[1, 2], num_blocks=1, attn_resolutions=[16])
    return model, lambda model, x, condition, t: model(torch.cat([x, condition], 1), t, None)


def nemo_transolver():
    from physicsnemo.models.transolver import Transolver

    model = Transolver(1, 1, embedding_dim=2, n_layers=3, n_hidden=64, n_head=4, slice_num=32, use_te=False)

    def call(model, x, condition, t):
        points = stacked(x, condition, t).flatten(2).mT
        return model(points[..., :1], points[..., 1:]).mT.reshape(x.shape)

    return model, call


# By the package that each needs.
FLOWS = {
    **dict.fromkeys([diffusers_unet, diffusers_dit], "diffusers"),
    torchcfm_unet: "torchcfm",
    **dict.fromkeys([neuralop_fno, neuralop_uno, neuralop_gino], "neuralop"),
    **dict.fromkeys([well_convnext, well_avit], "the_well"),
    **dict.fromkeys([nemo_afno, nemo_song_unet, nemo_transolver], "physicsnemo"),
}

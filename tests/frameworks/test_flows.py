"""The recipes in docs/integrations.md for torchcfm and neuraloperator, against plain loops."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from toys import used

from fuseval import FlowEvaluator, VelocityField


def plain_mse(velocity, loader, denormalize=lambda x: x, n_steps=3):
    errors = []
    for number, (condition, target) in enumerate(loader):
        x = torch.randn(len(target), target[0].numel(), generator=torch.Generator().manual_seed(1009 * number)).view_as(
            target
        )
        with torch.no_grad():
            for step in range(n_steps):
                x = x + velocity(x, condition, torch.full((len(x),), step / n_steps)) / n_steps
        errors.append((denormalize(x) - target).square())
    return float(torch.cat(errors).mean())


def test_a_torchcfm_unet(every_optimization):
    unet = pytest.importorskip("torchcfm.models.unet")
    model = unet.UNetModel((1, 32, 32), 32, 1, channel_mult=(1, 2), class_cond=True, num_classes=4).eval()
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    loader = DataLoader(TensorDataset(torch.randint(4, (10,)), torch.randn(10, 1, 32, 32)), 4)
    field = VelocityField(model, lambda model, x, label, t: model(t, x, label))
    evaluator = FlowEvaluator(field, loader, target_key=1, condition_key=0, n_steps=3, metrics=["mse"])
    assert evaluator()["mse"] == pytest.approx(plain_mse(field, loader), rel=1e-5)
    assert used(evaluator) >= {"tracing", "kernels", "workers", "regrouping"}, evaluator.explain()


def test_a_neuraloperator_fno(every_optimization):
    neuralop = pytest.importorskip("neuralop")
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer

    def call(model, x, condition, t):
        return model(torch.cat([x, condition, t.view(-1, 1, 1, 1).expand_as(x)], 1))

    inputs, targets = torch.randn(10, 1, 16, 16), 5 + 3 * torch.randn(10, 1, 16, 16)
    normalizer, loader = UnitGaussianNormalizer(dim=[0, 2, 3]), DataLoader(TensorDataset(inputs, targets), 4)
    normalizer.fit(targets)
    field = VelocityField(neuralop.models.FNO((8, 8), 3, 1, 16), call)
    evaluator = FlowEvaluator(
        field, loader, prepare=tuple, n_steps=3, metrics=["mse"], normalizer=normalizer, target_normalized=False
    )
    assert evaluator()["mse"] == pytest.approx(plain_mse(field, loader, normalizer.inverse_transform), rel=1e-5)
    assert used(evaluator) >= {"tracing", "workers", "regrouping"}, evaluator.explain()

import copy
import json
import os
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader
from toys import Net, Springs, fields, molecules

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField
from fuseval.integrations.lightning import ValidationCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x, condition, t):
        return self.net(x, condition, t)

    def training_step(self, batch):
        x = torch.zeros_like(batch["target"])
        return (self(x, batch["input"], x[:, 0, 0]) - batch["target"]).square().mean()

    def on_train_batch_end(self, *_):
        for mean, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05)


class WithValidation(Module):
    def validation_step(self, batch):
        pass

    def val_dataloader(self):
        return DataLoader(fields(4), 4)


def flow(model, **options):
    return FlowEvaluator(VelocityField(model), DataLoader(fields(), 4), n_steps=2, **options)


def fit(module, callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    quiet["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = pl.Trainer(callbacks=callbacks, **{"max_epochs": 4} | quiet | options)
    trainer.fit(module, DataLoader(fields(), 4))
    return trainer


def assert_each_checkpoint_has_its_own_score(saver, count, part="net"):
    assert len(saver.best_k_models) == count
    for path, score in saver.best_k_models.items():
        module = Module()
        module.load_state_dict(torch.load(path, weights_only=False)["state_dict"])
        assert flow(getattr(module, part))()["rel_l2"] == pytest.approx(float(score), rel=1e-6)
    assert len({float(score) for score in saver.best_k_models.values()}) == count


class EveryEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize("kind", [Module, WithValidation])
@pytest.mark.parametrize("averaging", [None, WeightAveraging, EveryEpoch])
def test_checkpoints_hold_the_weights_that_were_scored(tmp_path, kind, averaging):
    module, saver = kind(), ModelCheckpoint(tmp_path, monitor="val/rel_l2", save_top_k=-1)
    averagers = [averaging(avg_fn=get_ema_avg_fn(0.7))] if averaging else []
    fit(module, [saver, EarlyStopping("val/rel_l2", patience=9), ValidationCallback(flow(module.net)), *averagers])
    assert_each_checkpoint_has_its_own_score(saver, 4)


@pytest.mark.parametrize(
    ("ours", "saving", "training", "count"),
    [
        ({"every_n_epochs": 2}, {}, {"check_val_every_n_epoch": 2}, 2),
        ({}, {}, {"val_check_interval": 0.5}, 8),
        ({"every_n_steps": 5}, {"every_n_train_steps": 5}, {"accumulate_grad_batches": 2}, 2),
        ({}, {}, {"precision": "bf16-mixed"}, 4),
    ],
)
def test_schedules_and_precision(tmp_path, ours, saving, training, count):
    module, saver = WithValidation(), ModelCheckpoint(tmp_path, monitor="val/rel_l2", save_top_k=-1, **saving)
    fit(module, [saver, ValidationCallback(lambda module: flow(module.net), **ours)], **training)
    assert_each_checkpoint_has_its_own_score(saver, count)


def test_an_ema_submodule_of_a_compiled_module(tmp_path):
    module, saver = (
        torch.compile(Module(), backend="eager"),
        ModelCheckpoint(tmp_path, monitor="val/rel_l2", save_top_k=-1),
    )

    class Late(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            assert trainer.training and module.training

    fit(module, [saver, ValidationCallback(lambda module: flow(module.ema)), Late()])
    assert_each_checkpoint_has_its_own_score(saver, 4, "ema")


def test_transfer_hooks_and_forces_under_inference_mode():
    class Shifting(WithValidation):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"forces": batch["forces"] + 1} if "forces" in batch and self.trainer.validating else batch

    model, batch = Springs(), molecules([3, 4])
    expected = AtomisticEvaluator(model, [batch | {"forces": batch["forces"] + 1}])()["forces_mae"]
    trainer = fit(Shifting(), [ValidationCallback(AtomisticEvaluator(model, [batch]), prefix="")], max_epochs=1)
    assert float(trainer.callback_metrics["forces_mae"]) == pytest.approx(expected)
    assert trainer.validate(Shifting(), verbose=False)[0]["forces_mae"] == pytest.approx(expected)


def test_ddp(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=200)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all(logged == pytest.approx(alone, rel=1e-6) for logged, alone, _ in results)
    assert sorted(batches for *_, batches in results) == [3, 3]


if __name__ == "__main__":
    module, seen = Module(), []
    evaluator = flow(module.net, prepare=lambda batch: seen.append(1) or (batch["input"], batch["target"]))
    trainer = fit(module, [ValidationCallback(evaluator)], devices=2, strategy="ddp", max_epochs=1)
    with open(f"{sys.argv[1]}/{trainer.global_rank}.json", "w") as file:
        json.dump([float(trainer.callback_metrics["val/rel_l2"]), flow(module.net)()["rel_l2"], len(seen)], file)

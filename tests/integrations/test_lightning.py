import copy
import csv
import json
import os
import subprocess
import sys

import cloudpickle
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader
from toys import Net, Springs, fields, molecules

from fuseval import AtomisticEvaluator, FieldEvaluator, FlowEvaluator, RolloutEvaluator, VelocityField
from fuseval.integrations.lightning import ValidationCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as if this file were a script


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


QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def fit(module, callbacks, **options):
    quiet = QUIET | {"enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks)}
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


def deterministic(module):
    def predict(net, condition):
        return net(torch.zeros_like(condition), condition, condition.new_zeros(len(condition)))

    return FieldEvaluator(module.net, DataLoader(fields(), 4), call=predict)


def rollout(module):
    data = [{"input": sample["input"], "target": torch.stack([sample["target"]] * 3)} for sample in fields()]
    return RolloutEvaluator(VelocityField(module.net), DataLoader(data, 4), n_steps=2, threshold=1.5)


@pytest.mark.parametrize("make", [deterministic, rollout])
def test_other_surrogates(make):
    module = Module()
    logged = fit(module, [ValidationCallback(make)], max_epochs=2).callback_metrics
    assert logged == pytest.approx({f"val/{name}": value for name, value in make(module)().items()})


def test_a_rollout_in_the_background():
    callback = ValidationCallback(rollout, background=True, cores=1)
    module = Module()
    fit(module, [callback], max_epochs=2)
    module.load_state_dict(callback.best.weights)
    evaluator = rollout(module)
    assert callback.best.report.metrics == pytest.approx(evaluator())
    torch.testing.assert_close(callback.best.report.breakdowns, evaluator.report().breakdowns, rtol=1e-4, atol=1e-6)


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


class Testable(WithValidation):
    __test__ = False

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        pass


def test_testing_scores_the_test_data():
    module = Testable()
    callback = ValidationCallback(flow(module.net), background=True)
    trainer = pl.Trainer(callbacks=[callback], **QUIET)
    loaders = [DataLoader(fields(count), 4) for count in (5, 9)]
    expected = [FlowEvaluator(VelocityField(module.net), loader, n_steps=2)()["rel_l2"] for loader in loaders]
    assert trainer.test(module, loaders[0], verbose=False) == [{"test/rel_l2": pytest.approx(expected[0])}]
    both = trainer.test(module, loaders, verbose=False)[0]
    assert [both[f"test/rel_l2/dataloader_idx_{n}"] for n in range(2)] == pytest.approx(expected)
    validation = pytest.approx(flow(module.net)()["rel_l2"])
    assert trainer.validate(module, verbose=False) == [{"val/rel_l2": validation}]
    callback.evaluator = AtomisticEvaluator(Springs(), [molecules([3, 4])], groups=["a", "b"])
    with pytest.raises(ValueError, match="test_evaluator="):
        trainer.test(module, loaders[0])
    callback.test_evaluator = lambda module: flow(module.net)
    assert trainer.test(module, loaders[0], verbose=False) == [{"test/rel_l2": validation}]


def rows_of(logger, name):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(int(row["step"]), int(row["epoch"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


class Annealed(Module):
    """Both the model and a hook look at the trainer."""

    def forward(self, x, condition, t):
        return self.net(x, condition, t) * (1 + self.current_epoch % 2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"target": batch["target"] + 1} if self.trainer.validating else batch


def test_the_background_logs_what_the_foreground_does_and_keeps_the_best(tmp_path):
    def run(name, *callbacks):
        torch.manual_seed(0)
        module = Annealed()
        loggers = [CSVLogger(tmp_path / name), TensorBoardLogger(tmp_path / name)]
        averaging = WeightAveraging(avg_fn=get_ema_avg_fn(0.7))
        return fit(module, [*callbacks, averaging], logger=loggers, max_epochs=3, accumulate_grad_batches=2)

    saver = ModelCheckpoint(tmp_path, monitor="val/rel_l2")
    callback = ValidationCallback(flow, background=True, cores=1)
    foreground = run("foreground", ValidationCallback(flow), saver)
    background = run("background", callback, ModelCheckpoint(tmp_path / "kept"))
    expected = rows_of(foreground.logger, "val/rel_l2")
    torch.testing.assert_close(rows_of(background.logger, "val/rel_l2"), expected, rtol=1e-6, atol=0)
    assert float(background.callback_metrics["val/rel_l2"]) == pytest.approx(expected[-1][2])
    for trainer in (foreground, background):
        events = EventAccumulator(trainer.loggers[1].log_dir, {"images": 0}).Reload()
        assert [image.step for image in events.Images("val/report")] == [step for step, *_ in expected]

    best = torch.load(saver.best_model_path, weights_only=False)
    assert (callback.best.epoch, callback.best.step) == (best["epoch"], best["global_step"]) != (2, 9)
    assert list(map(str, (tmp_path / "kept").glob("best*"))) == [callback.best.path]
    for weights in (callback.best.weights, Annealed.load_from_checkpoint(callback.best.path).state_dict()):
        torch.testing.assert_close(weights, best["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(*(t.lightning_module.state_dict() for t in (foreground, background)), rtol=0, atol=0)
    assert callback.evaluator.submitter().dispatcher is None

    resumed = ValidationCallback(flow, background=True)
    background.save_checkpoint(tmp_path / "last.ckpt")
    trainer = pl.Trainer(callbacks=[resumed], max_epochs=3, enable_checkpointing=False, **QUIET)
    trainer.fit(Annealed(), DataLoader(fields(), 4), ckpt_path=tmp_path / "last.ckpt")
    assert (resumed.best.score, resumed.best.path) == (callback.best.score, callback.best.path)


def test_patience_stops_the_run():
    module = Module()
    values = {"distance": lambda p, y: (p - y).flatten(1).norm(dim=1)}
    options = {"monitor": "val/distance", "patience": 2, "max_pending": 1, "cores": 1}
    frozen = flow(copy.deepcopy(module.net), metrics=["mae", values])
    callback = ValidationCallback(frozen, every_n_steps=2, background=True, **options)
    trainer = fit(module, [callback])
    assert 6 <= trainer.global_step <= 10
    assert (callback.best.step, callback.best.score) == (2, pytest.approx(frozen()["distance"]))


@pytest.mark.parametrize("monitor", [ModelCheckpoint, EarlyStopping])
def test_lightnings_monitors_get_no_late_results(monitor):
    with pytest.raises(ValueError, match="monitor= and patience= instead"):
        fit(Module(), [ValidationCallback(flow, background=True), monitor(monitor="val/rel_l2")])
    with pytest.raises(ValueError, match="patience= needs background=True"):
        ValidationCallback(flow, patience=3)


def test_figures_reach_wandb(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path))
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    try:
        fit(
            Module(),
            [ValidationCallback(flow)],
            logger=WandbLogger(save_dir=tmp_path, offline=True, settings=settings),
            max_epochs=2,
        )
    finally:
        wandb.teardown()
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/val/report_*.png"))) == 2


def test_ddp(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=200)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for result in (first, second):
        assert [result["val"], result["late"]] == pytest.approx([result["alone"]] * 2, rel=1e-6)
        assert result["batches"] == 3
    assert first["submitted"] == pytest.approx(first["alone"], rel=1e-6) and second["submitted"] is None
    assert first["stopped"] == second["stopped"] < 10


if __name__ == "__main__":
    module, seen = Module(), []
    evaluator = flow(module.net, prepare=lambda batch: seen.append(1) or (batch["input"], batch["target"]))
    late = ValidationCallback(flow(module.net), prefix="late/", background=True)
    trainer = fit(module, [ValidationCallback(evaluator), late], devices=2, strategy="ddp", max_epochs=1)
    result = {name: float(trainer.callback_metrics[f"{name}/rel_l2"]) for name in ("val", "late")}
    result |= {"alone": flow(module.net)()["rel_l2"], "batches": len(seen)}

    wrapped = flow(
        torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module.net)),
        process_group=torch.distributed.group.WORLD,
    )
    wrapped.data_loader = DataLoader(fields(), 4, sampler=torch.utils.data.DistributedSampler(fields()))
    report = wrapped.submit().result()
    result["submitted"] = report and report.metrics["rel_l2"]
    stopper = ValidationCallback(wrapped, background=True, patience=1, max_pending=1)
    result["stopped"] = fit(module, [stopper], devices=2, strategy="ddp", max_epochs=10).current_epoch
    with open(f"{sys.argv[1]}/{trainer.global_rank}.json", "w") as file:
        json.dump(result, file)

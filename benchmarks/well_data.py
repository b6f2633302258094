"""A small data set in The Well's format, and The Well's own validation loop over it."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import torch
import yaml
from the_well.benchmark.metrics import NRMSE, RMSE, VRMSE
from the_well.benchmark.trainer import Trainer, training
from the_well.data import WellDataModule
from the_well.data.normalization import ZScoreNormalization

# Each field's order as a tensor, whether it changes in time, and its mean and deviation.
FIELDS = {"depth": (0, False, 5.0, 2.0), "pressure": (0, True, 100.0, 3.0), "velocity": (1, True, -1.0, 0.5)}


def write_file(path, trajectories, steps, size, generator):
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="waves", grid_type="cartesian", n_spatial_dims=2, n_trajectories=trajectories)
        file.attrs["simulation_parameters"] = []
        file.create_group("boundary_conditions")
        file.create_group("scalars").attrs["field_names"] = []
        dimensions = file.create_group("dimensions")
        dimensions.attrs["spatial_dims"] = ["x", "y"]
        for name, count in {"time": steps, "x": size, "y": size}.items():
            dimensions.create_dataset(name, data=np.linspace(0, 1, count, dtype="f")).attrs["sample_varying"] = False
        for order in range(3):
            names = [name for name, field in FIELDS.items() if field[0] == order]
            file.create_group(f"t{order}_fields").attrs["field_names"] = names
        for name, (order, changes, mean, deviation) in FIELDS.items():
            values = generator.normal(mean, deviation, (trajectories, *[steps] * changes, size, size, *[2] * order))
            field = file[f"t{order}_fields"].create_dataset(name, data=values.astype("f"))
            field.attrs.update(dim_varying=[True, True], sample_varying=True, time_varying=changes)


def data_module(folder, trajectories, steps, size, batch_size, normalization=ZScoreNormalization, **options):
    """Two states of history, of three channels each, and one constant field."""
    root = Path(folder) / "active_matter"  # it has to have the name of one of The Well's data sets
    generator = np.random.default_rng(0)
    for split in ("train", "valid", "test"):
        (root / "data" / split).mkdir(parents=True)
        write_file(root / "data" / split / "waves.hdf5", trajectories, steps, size, generator)

    def table(value):
        return {name: [value(*rest)] * 2 if order else value(*rest) for name, (order, _, *rest) in FIELDS.items()}

    stats = {
        "mean": table(lambda mean, deviation: mean),
        "std": table(lambda mean, deviation: deviation),
        "rms": table(lambda mean, deviation: abs(mean)),
        "mean_delta": table(lambda mean, deviation: deviation / 10),
        "std_delta": table(lambda mean, deviation: deviation * 1.4),
        "rms_delta": table(lambda mean, deviation: deviation * 1.5),
    }
    (root / "stats.yaml").write_text(yaml.safe_dump(stats))
    options |= {"n_steps_input": 2, "use_normalization": True, "normalization_type": normalization}
    return WellDataModule(str(folder), root.name, batch_size, data_workers=0, boundary_return_type=None, **options)


def their_loop(model, data, folder, leads, every_metric=False):
    """A function from a loader to what The Well logs: three metrics, or all of its defaults. It draws nothing."""
    folders = dict.fromkeys(["checkpoint_folder", "artifact_folder", "viz_folder"], str(folder))
    counts = dict.fromkeys(["epochs", "checkpoint_frequency", "val_frequency", "rollout_val_frequency"], 1)
    trainer = Trainer(
        formatter="channels_first_default",
        model=model,
        datamodule=data,
        optimizer=None,
        loss_fn=RMSE(),
        max_rollout_steps=leads,
        short_validation_length=1,
        make_rollout_videos=False,
        num_time_intervals=1,
        device=torch.device("cpu"),
        **folders,
        **counts,
    )
    if not every_metric:
        trainer.validation_suite = [VRMSE(), NRMSE(), RMSE()]

    def validate(loader):
        # The values by lead, of the last batch, go only to its plots.
        plot = mock.Mock()
        patches = {
            "validation_plots": [],
            "plot_all_time_metrics": plot,
            "long_time_metrics": ["VRMSE", "NRMSE", "RMSE"],
        }
        with mock.patch.multiple(training, **patches), contextlib.redirect_stderr(io.StringIO()):
            return trainer.validation_loop(loader, full=True)[1] | plot.call_args.args[0]

    return validate

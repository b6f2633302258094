"""Two gloo ranks give the single-process result. One launch runs every scenario."""

import datetime
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from toys import Formula, Net, Replay, Springs, fields, molecules, towards_condition

from fuseval import (
    AtomisticEvaluator,
    FieldEvaluator,
    FlowEvaluator,
    RolloutEvaluator,
    VelocityField,
    collect_predictions,
)


def loader(data, batch_size, group, collate=None, **options):
    sampler = None if group is None else DistributedSampler(data, **{"shuffle": False} | options)
    return DataLoader(data, batch_size, sampler=sampler, collate_fn=collate)


def concatenate(items):
    return {key: torch.cat([item[key] for item in items]) for key in items[0] if key not in ("batch", "edge_index")}


def errors(values):
    return [molecules([1], energy=torch.zeros(1), predicted_energy=torch.tensor([float(value)])) for value in values]


def padded_sampler(group):
    data = [{"input": torch.full((1, 1), value), "target": torch.ones(1, 1)} for value in (1.0, 1.0, 4.0)]
    return FlowEvaluator(
        VelocityField(Formula(towards_condition)), loader(data, 2, group), n_steps=1, process_group=group
    )()


def energy_errors(group):
    return AtomisticEvaluator(
        Replay(), loader(errors([6, 3, 0]), 1, group, concatenate), ["energy"], process_group=group
    )()


def one_sample_under_ddp(group):
    model = Net()
    model.register_buffer("count", torch.ones(1))
    wrapped = model if group is None else nn.parallel.DistributedDataParallel(model)
    return FlowEvaluator(VelocityField(wrapped), loader(fields(1), 2, group), n_steps=2, process_group=group)()


def dropping_sampler(group):
    data = loader(errors(range(7)), 2, group, concatenate, shuffle=True, drop_last=True)
    return collect_predictions(Replay(), data, "cpu", ["energy"], process_group=group)["energy"][0].tolist()


def flow_report(group, data=None, **options):
    options |= {"metrics": ["rel_l2", "crps", "spearman"], "ensemble_size": 3, "keep_worst": 2, "process_group": group}
    evaluator = FlowEvaluator(VelocityField(Net()), data or DataLoader(fields(), 4, shuffle=True), n_steps=2, **options)
    metrics, report = evaluator(), evaluator.report()
    return metrics, report.indices, report.per_sample, report.fields, report.calibration


def flow_over_a_list(group):
    return flow_report(group, list(DataLoader(fields(), 5)), noise="sample", average="batch")


def surrogate_report(kind, model, group, count=7, **options):
    data = [{"input": torch.randn(3, 1, 16), "target": torch.randn(3, 1, 16), "nu": n % 2} for n in range(count)]
    data = data if kind is FieldEvaluator else [sample | {"input": sample["input"][0]} for sample in data]
    options |= {"layout": "btc*", "groups": "nu", "spectra": True, "keep_worst": 2, "process_group": group}
    evaluator = kind(model, loader(data, 2, group), **options)
    evaluator()
    report = evaluator.report()
    return report.metrics, report.breakdowns, report.per_sample, report.fields, report.calibration


def deterministic_report(group):
    return surrogate_report(FieldEvaluator, nn.Linear(16, 16), group)


def rollout_of_one_batch(group):
    return surrogate_report(RolloutEvaluator, nn.Linear(16, 16), group, count=2, threshold=1.05)


def sampled_rollout(group):
    field = VelocityField(nn.Linear(16, 16), lambda model, x, condition, t: model(x + condition))
    return surrogate_report(RolloutEvaluator, field, group, n_steps=2, ensemble_size=2, metrics=["vrmse", "crps"])


def potential_report(group):
    batches = [molecules([2, 3, 1 + number]) for number in range(5)]
    del batches[1]["forces"]
    options = {"groups": list("abc" * 5), "keep_pairs": True, "fit_residual": True, "process_group": group}
    evaluator = AtomisticEvaluator(Springs(), batches, metrics=["mae", "p95"], **options)
    return evaluator(), evaluator.report().pairs, evaluator.report().per_sample, evaluator.report().breakdowns


def failure_on_one_rank(group):
    batches = errors([1, 2])
    batches[1]["predicted_energy"] = torch.zeros(3)
    with pytest.raises(ValueError, match="predicted energy has shape"):
        AtomisticEvaluator(Replay(), batches, ["energy"], process_group=group)()
    return 0


def rank_zero_alone(group):
    return energy_errors(None) if group is None or dist.get_rank() == 0 else {"energy_mae": 3.0, "energy_rmse": 15**0.5}


SCENARIOS = [
    *(padded_sampler, energy_errors, one_sample_under_ddp, dropping_sampler),
    *(deterministic_report, rollout_of_one_batch, sampled_rollout),
    *(flow_report, flow_over_a_list, potential_report, failure_on_one_rank, rank_zero_alone),
]


def run_all(group):
    results = {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        results[scenario.__name__] = scenario(group)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), str(folder)], env=environment) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    return run_all(None), *(torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2))


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_every_rank_gets_the_single_process_result(results, name):
    alone, *ranks = results
    for shared in ranks:
        torch.testing.assert_close(shared[name], alone[name], rtol=1e-6, atol=1e-6, equal_nan=True)


def test_no_sample_is_repeated_or_dropped(results):
    shared = results[2]
    assert shared["padded_sampler"]["rel_l2"] == pytest.approx(1) and shared["energy_errors"]["energy_mae"] == 3
    np.testing.assert_array_equal(shared["dropping_sampler"], range(7))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
    torch.save(run_all(dist.group.WORLD), f"{folder}/{rank}.pt")
    dist.destroy_process_group()

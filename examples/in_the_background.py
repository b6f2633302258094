"""Validate in another process while training goes on, and save the best weights."""

import math

import torch
from plain_loop import Velocity, flow_matching_loss, loader

from fuseval import FlowEvaluator, VelocityField

model = Velocity()
training = loader(512)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
evaluator = FlowEvaluator(VelocityField(model), loader(64), n_steps=20)
pending = {}
lowest = math.inf


def take_results():
    global lowest
    for epoch in [epoch for epoch, future in pending.items() if future.done()]:
        future = pending.pop(epoch)
        report = future.result()
        print(epoch, report.metrics)
        if report.metrics["rel_l2"] < lowest:
            lowest = report.metrics["rel_l2"]
            torch.save(future.weights, "best.pt")
            report.to_json("best.json")


for epoch in range(6):
    for batch in training:
        optimizer.zero_grad()
        flow_matching_loss(model, batch).backward()
        optimizer.step()
    pending[epoch] = evaluator.submit(device="cpu", weights_of=model)
    take_results()

evaluator.release()  # waits for the last result
take_results()

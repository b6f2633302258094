"""A bare Euler loop around a velocity model that was exported to ONNX, in float32. It scores nothing."""

import importlib.util
import io

import numpy as np
import torch

STEPS = 50  # the evaluators' default


def onnx_runtime(exported):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next side
    session = onnxruntime.InferenceSession(exported, options)
    return lambda inputs: session.run(None, inputs)[0]


def openvino(exported):
    from openvino import Core

    core = Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(exported), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": openvino}


def loops(model, loader, members):
    """By the name of each runtime that is installed and takes the model. Each batch size has an export of its own."""
    conditions = [batch["input"].flatten(1).repeat(members, 1) for batch in loader]
    try:
        exports = {len(condition): _exported(model, condition) for condition in conditions}
    except RuntimeError:  # the exporter has no complex tensors
        return {}
    installed = filter(importlib.util.find_spec, RUNTIMES)
    return {
        name: _loop({rows: RUNTIMES[name](exported) for rows, exported in exports.items()}, conditions)
        for name in installed
    }


def _exported(model, condition):
    file = io.BytesIO()
    example = torch.randn_like(condition), condition, torch.rand(len(condition), 1)
    torch.onnx.export(model.eval(), example, file, input_names=["x", "condition", "t"], dynamo=False)
    return file.getvalue()


def _loop(velocities, conditions):
    def loop():
        for condition in map(torch.Tensor.numpy, conditions):
            x = torch.randn(condition.shape).numpy()
            for step in range(STEPS):
                t = np.full((len(x), 1), step / STEPS, np.float32)
                x = x + velocities[len(x)]({"x": x, "condition": condition, "t": t}) / STEPS

    return loop

"""What xbench/device/xla_private.py assumes of torch_xla. If a new torch_xla fails here, that is the file to change."""

import re
from functools import reduce

import pytest
import torch

from tests.support import ROOT, on_xla, tiny
from xbench import open_backend

pytestmark = pytest.mark.xla


def missing_functions():
    import torch_xla

    used = set(re.findall(r"\b_C\.([\w.]+)\(", (ROOT / "xbench/device/xla_private.py").read_text()))
    assert len(used) > 10
    return [
        name for name in used if not reduce(lambda o, part: getattr(o, part, None), name.split("."), torch_xla._XLAC)
    ]


def test_torch_xla_still_has_the_private_functions():
    assert on_xla(1, missing_functions) == []


def test_no_other_file_uses_the_private_api():
    assert [path.name for path in (ROOT / "xbench").rglob("*.py") if "_XLAC" in path.read_text()] == ["xla_private.py"]


def observe():
    with open_backend(tiny("device.backend=xla")) as backend:
        import torch_xla.debug.metrics as metrics

        from xbench.device import xla_private as private

        tracer, seen = backend.tracer, {"devices": private.local_device_names()}
        state, other = (tracer.replicated(torch.full((3,), value)) for value in (1.0, 5.0))
        (rows,) = backend.send(torch.arange(12.0).view(4, 3))
        outputs = [state + rows.sum(0)]
        seen["pending"] = private.is_pending([state, *outputs])
        seen["same key"] = [private.graph_key(outputs) == private.graph_key([t + rows.sum(0)]) for t in (other, -state)]
        operands, state_id = private.graph_inputs(outputs), private.buffer_ids([state])[0]
        place = private.buffer_ids(operands).index(state_id)
        key = private.compile_graph(outputs, [state])
        outputs.clear()
        seen["compiled, then run"] = [
            metrics.counter_value("UncachedCompile"),
            metrics.metric_data("ExecuteReplicatedTime"),
        ]
        (first,) = private.run_graph(key, operands)
        operands[place] = first
        seen["replayed"] = private.run_graph(key, operands)[0].tolist()
        seen["compilations"] = metrics.counter_value("UncachedCompile")

        def on_each_device(own):
            return {"own": own.int().sum(0) * 2.0, "all": tracer.sum_over_devices(own.sum(0))}

        parts = tracer.on_each_device(on_each_device, rows)
        seen["by device"] = [part.tolist() for part in backend.fetch(list(parts.values()))]
        return seen


def test_they_still_do_what_is_assumed():
    seen = on_xla(2, observe)
    assert seen["devices"] == ["CPU:0", "CPU:1"]
    assert seen["pending"] == [False, True]
    assert seen["same key"] == [True, False], "a graph's key must follow its operations, and not its inputs' values"
    assert seen["compiled, then run"] == [1, None], "compiling must not run the graph"
    assert (seen["replayed"], seen["compilations"]) == ([37, 45, 53], 1), "a replay must take new inputs"
    assert seen["by device"] == [[[6, 10, 14], [30, 34, 38]], [[18, 22, 26]] * 2]

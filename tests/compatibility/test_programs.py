"""A program written against a release keeps working. That release wrote what is expected."""

import contextlib
import json
import runpy
from pathlib import Path

from support.http_gateway import Engine
from support.surface import surface

RELEASE = Path(__file__).with_name("0.1.0")


def test_every_name_argument_flag_field_and_metric_is_still_there():
    then = json.loads((Path(__file__).with_name("451b536") / "surface.json").read_text())
    now = surface()
    assert then.keys() - now.keys() == set()
    gone = [(name, fact) for name in then for fact in then[name] if fact not in now[name]]
    new = [(name, fact) for name in then for fact in now[name] if fact not in then[name]]
    assert [(name, fact) for name, fact in gone if not fact.endswith("!")] == []
    assert [(name, fact) for name, fact in new if fact.endswith("!")] == []


def test_a_program_gets_the_same_results_offline_over_grpc_and_on_every_route():
    main, model = runpy.run_path(RELEASE / "program.py")["main"], str(RELEASE / "model")
    with (
        contextlib.closing(Engine(model, num_blocks=64)) as engine,
        engine.gateway(served_model_name="small", api_key=["key"]) as gateway,
    ):
        results = main(model, gateway.address, gateway.url)
    assert results == json.loads((RELEASE / "program.expected.json").read_bytes())

"""Every command, flag and variable in `deploy/` and its manual exists. Nothing is started."""

import functools
import json
import re
import shlex

import httpx
import pytest
import typer
import yaml

from support.manifests import COMPOSE_FILES, DOCKERFILE, containers, named, resources
from support.monitoring import DEPLOY, ROOT, check
from warmfleet.cli.main import app
from warmfleet.controller.scaling import SizeLimits
from warmfleet.core.options import ServeOptions

MANUAL = [ROOT / "docs" / "deployment.md", ROOT / "docs" / "monitoring.md"]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


@functools.cache
def commands(program):
    from ray.scripts.scripts import cli

    return {"warmfleet": typer.main.get_command(app), "ray": cli}[program].commands


def parse(program, name, *arguments):
    """What the program's own parser makes of a command line."""
    return commands(program)[name].make_context(name, list(arguments)).params


def lines_of(container):
    """Runs a container's script with its programs only printing their words. `serve` fails."""
    printing = (
        'ray() { echo ray "${@@Q}"; }; warmfleet() { echo warmfleet "${@@Q}"; [ $1 != serve ]; }; '
        'exec() { "$@"; }; ulimit() { :; }; sleep() { :; }\n'
    )
    generated = {"KUBERAY_GEN_RAY_START_CMD": "ray start --head  --block  --num-cpus=0 "}
    printed = check(*container["command"], printing + container["args"][0], env=generated)
    return sorted(map(shlex.split, printed.splitlines()))


def test_the_parser_refuses_what_does_not_exist():
    for line in (["warmfleet", "serve", "--wokers", "2"], ["ray", "start", "--haed"]):
        with pytest.raises(Exception, match="No such option"):
            parse(*line)


def test_the_images_and_composes_commands_exist():
    (default,) = re.findall(r"^CMD (.*)", DOCKERFILE.read_text(), re.MULTILINE)
    service = yaml.safe_load(COMPOSE_FILES[0].read_text())["services"]["warmfleet"]
    for arguments in (json.loads(default), service["command"]):
        assert parse("warmfleet", *arguments)["option_host"] == "0.0.0.0"


def test_pods_start_ray_and_warmfleet_and_a_head_that_finds_a_fleet_adds_a_gateway():
    scripts = {c["name"]: lines_of(c) for c in containers() if "command" in c}
    assert {name: [line[:2] for line in lines] for name, lines in scripts.items()} == {
        "head": [["ray", "start"], ["warmfleet", "gateway"], ["warmfleet", "serve"]],
        "gateway": [["ray", "start"], ["warmfleet", "gateway"]],
    }
    for name, (joining, *running) in scripts.items():
        assert (parse(*joining)["block"], parse(*joining)["num_cpus"]) == (name == "head", 0)
        assert all(parse(*line)["option_ray_address"] == "auto" for line in running)


def test_the_batch_job_asks_for_the_gpus_that_its_cluster_has():
    (job,) = resources("RayJob")
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert parse(*shlex.split(job["spec"]["entrypoint"]))["option_workers"] == group["replicas"]


def test_the_serving_fleets_options_are_valid_and_fit_its_cluster():
    (config,), (cluster,) = resources("ConfigMap"), resources("RayCluster")
    options = ServeOptions.parse(
        {name.removeprefix("WARMFLEET_").lower(): value for name, value in config["data"].items()}
    )
    (group,) = cluster["spec"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    limits = SizeLimits.of(options)
    sizes = [group[key] for key in ("replicas", "minReplicas", "maxReplicas")]
    assert [limits.first, limits.least, limits.most] == sizes
    assert options.tensor_parallel_size == int(gpus) and cluster["spec"]["enableInTreeAutoscaling"]


def test_ray_has_every_start_parameter():
    for parameters in named("rayStartParams"):
        parse("ray", "start", *(f"--{name}={value}" for name, value in parameters.items()))


def test_every_variable_and_every_flag_named_in_passing_exists():
    parameters = [p for command in commands("warmfleet").values() for p in command.params]
    text = "".join(path.read_text() for path in [*DEPLOY.rglob("*.y*ml"), DOCKERFILE, *MANUAL])
    assert set(re.findall(r"WARMFLEET_[A-Z_]+", text)) <= {p.envvar for p in parameters}
    parameters += commands("ray")["start"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert set(re.findall(r"`(--[a-z-]+)", text)) <= flags


@pytest.mark.parametrize("page", MANUAL, ids=lambda path: path.name)
def test_the_manuals_commands_exist(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    pattern = r"(?:^|-- )((?:warmfleet|ray) .*)"
    lines = re.findall(pattern, blocks.replace("\\\n", ""), re.MULTILINE)
    assert lines
    for line in lines:
        parse(*shlex.split(line, comments=True))


def test_a_gateway_answers_every_probe(fleet):
    paths = {probe["path"] for probe in named("httpGet")}
    paths.update(re.findall(r":8000(/\w+)", COMPOSE_FILES[0].read_text()))
    for path in paths:
        assert httpx.get(fleet.url + path, trust_env=False).status_code == 200

"""Each file passes its own checker, and agrees with the files around it."""

import json
import os
import re
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from support.manifests import COMPOSE_FILES, DOCKERFILE, containers, named, resources
from support.monitoring import DEPLOY, ROOT, check, needs
from warmfleet.core.options import FleetOptions, GatewayOptions

KUBERNETES_VERSION = "1.32"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@needs("hadolint", "see https://github.com/hadolint/hadolint")
def test_hadolint_finds_no_fault():
    check("hadolint", DOCKERFILE)


def test_the_build_context_holds_every_package_and_the_extras_exist():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    kept = {line[1:] for line in lines if line.startswith("!")}
    assert all((ROOT / name).exists() for name in kept)
    for package in PROJECT["tool"]["setuptools"]["packages"]:
        folder = ROOT.joinpath(*package.split(".")).resolve()
        assert folder.relative_to(ROOT.resolve()).parts[0] in kept
    (extra,) = re.findall(r"\.\[([\w-]+)\]", DOCKERFILE.read_text())
    assert extra in PROJECT["project"]["optional-dependencies"]


def test_the_cuda_image_finds_the_driver_and_a_compiler_and_pins_flash_attn_for_cuda_13():
    stage = DOCKERFILE.read_text().partition(" AS cuda\n")[2].partition("\nFROM")[0]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in stage and " gcc " in stage
    pinned = {line.partition("==")[0] for line in (ROOT / "constraints.txt").read_text().split()}
    assert {"flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels", "triton"} <= pinned
    assert "[cu13]" in PROJECT["project"]["optional-dependencies"]["flash-attn-4"][0]


@needs("docker-compose", "install conda-forge's package `docker-compose`")
@pytest.mark.parametrize(("count", "target"), [(1, "cpu"), (2, "cuda")])
def test_compose_accepts_the_file_and_its_paths_exist(count, target):
    flags = [f"--file={path}" for path in COMPOSE_FILES[:count]]
    services = json.loads(check("docker-compose", *flags, "config", "--format=json"))["services"]
    build = services["warmfleet"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(DOCKERFILE)
    assert build["target"] == target and f" AS {target}\n" in DOCKERFILE.read_text()
    for service in services.values():
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])


def test_kubernetes_schemas_accept_every_resource_and_pod():
    for resource in resources():
        if resource["apiVersion"] != "ray.io/v1":
            kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    for template in named("template"):
        pod = {"apiVersion": "v1", "kind": "Pod", **template}
        kubernetes_validate.validate(pod, KUBERNETES_VERSION, strict=True)


def closed(schema):
    """Refuses unknown fields, as the API server does."""
    if isinstance(schema, dict):
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
        for part in schema.values():
            closed(part)
    return schema


@pytest.mark.skipif(
    "KUBERAY_CRDS" not in os.environ,
    reason="set KUBERAY_CRDS to ray-operator/config/crd/bases in a checkout of KubeRay",
)
@pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])
def test_kuberays_schemas_accept_its_resources(kind):
    path = Path(os.environ["KUBERAY_CRDS"], f"ray.io_{kind.lower()}s.yaml")
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    (resource,) = resources(kind)
    jsonschema.Draft4Validator(closed(schema)).validate(resource)


def test_versions_are_those_of_this_release():
    tag = f"warmfleet:{PROJECT['project']['version']}"
    assert {container["image"] for container in containers()} == {f"{tag}-cuda", "redis:7.4"}
    for path in (DOCKERFILE, *COMPOSE_FILES, ROOT / "docs" / "deployment.md"):
        assert set(re.findall(r"warmfleet:\d+\.[\d.]+", path.read_text())) == {tag}
    (ray_version,) = set(named("rayVersion"))
    assert f"\nray=={ray_version}\n" in (ROOT / "constraints.txt").read_text()


def test_services_probes_and_scrapes_reach_the_gateways_ports():
    (deployment,) = resources("Deployment")
    template = deployment["spec"]["template"]
    (gateway,) = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in gateway["ports"]}
    assert ports == {"http": GatewayOptions().http_port, "grpc": GatewayOptions().grpc_port}
    *services, _ = resources("Service")  # The last is Redis's.
    for service in services:
        assert service["spec"]["selector"] == template["metadata"]["labels"]
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= {*ports}
    (job,) = yaml.safe_load((DEPLOY / "prometheus/kubernetes.yml").read_text())["scrape_configs"]
    (discovery,) = job["dns_sd_configs"]
    (headless,) = (s for s in resources("Service") if s["spec"].get("clusterIP") == "None")
    assert discovery["names"][0].startswith(headless["metadata"]["name"] + ".")
    assert discovery["port"] == ports["http"]
    (cluster,) = resources("RayCluster")
    assert f"--address={cluster['metadata']['name']}-head-svc:6379" in gateway["args"][0]


def test_the_head_reaches_redis_with_its_password():
    (cluster,), (redis,) = resources("RayCluster"), resources("StatefulSet")
    wanted, template = cluster["spec"]["gcsFaultToleranceOptions"], redis["spec"]["template"]
    service, (container,) = resources("Service")[-1], template["spec"]["containers"]
    (port,), (password,) = service["spec"]["ports"], container["env"]
    assert wanted["redisAddress"] == f"{service['metadata']['name']}:{port['port']}"
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert wanted["redisPassword"]["valueFrom"] == password["valueFrom"]


def test_the_start_up_probe_outlasts_a_load_and_the_grace_period_a_drain():
    (deployment,), (config,) = resources("Deployment"), resources("ConfigMap")
    pod = deployment["spec"]["template"]["spec"]
    probe = pod["containers"][0]["startupProbe"]
    probed_s = probe["periodSeconds"] * probe["failureThreshold"]
    assert probed_s >= int(config["data"]["WARMFLEET_PLACEMENT_TIMEOUT"]) + 1800
    assert deployment["spec"]["progressDeadlineSeconds"] > probed_s
    assert min(named("terminationGracePeriodSeconds")) > FleetOptions().drain_timeout + 10


def test_the_manual_creates_every_secret_that_is_read():
    manual = (ROOT / "docs" / "deployment.md").read_text()
    (name,) = {reference["name"] for reference in named("secretKeyRef")} | {*named("secretName")}
    assert f"kubectl create secret generic {name} " in manual
    created = set(re.findall(r"--from-literal=(\w+)=", manual))
    assert {reference["key"] for reference in named("secretKeyRef")} == created

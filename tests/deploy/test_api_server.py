"""A real Kubernetes API server accepts the manifests, and refuses them with a planted fault."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.kubernetes import LOOPBACK, PROGRAMS, ApiServer
from support.manifests import named, resources
from support.monitoring import DEPLOY
from support.served import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, PROGRAMS)),
        reason="install conda-forge's packages `etcd`, `kubernetes-server` and `kubernetes-client`",
    ),
]

# A warning fails too: the server gives one for a deprecated field, or a port or variable twice.
APPLY = ("apply", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server
        assert server.addresses_in_use() == {LOOPBACK}


@pytest.fixture
def kubectl(server, request):
    """Runs `kubectl` in a new namespace, which demands Kubernetes' baseline of pod security."""
    namespace = f"test-{abs(hash(request.node.name))}"
    server.kubectl("create", "namespace", namespace)
    server.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=baseline")

    def kubectl(*arguments, **options):
        return server.kubectl(f"--namespace={namespace}", *arguments, **options)

    kubectl("create", "serviceaccount", "default")  # In a whole cluster, a controller makes it.
    return kubectl


def listed(items):
    return {"apiVersion": "v1", "kind": "List", "items": items}


def test_the_built_in_resources_are_created_and_deleted(kubectl):
    built_in = [each for each in resources() if each["apiVersion"] != "ray.io/v1"]
    kubectl(*APPLY, "--filename=-", sending=listed(built_in))

    stored = kubectl("get", "--filename=-", "--output=json", sending=listed(built_in))
    kinds = [each["kind"] for each in json.loads(stored.stdout)["items"]]
    assert kinds == [each["kind"] for each in built_in]

    kubectl("delete", "--filename=-", sending=listed(built_in))
    assert not kubectl("get", "all,configmaps", "--output=name").stdout


def test_every_pod_is_admitted(kubectl):
    """KubeRay's schemas check only the types in a pod's template, and not the rules for a pod."""
    (redis,) = resources("StatefulSet")
    pods = []
    for number, template in enumerate(named("template")):
        if template == redis["spec"]["template"]:  # Its controller adds a volume for each claim.
            claims = [each["metadata"]["name"] for each in redis["spec"]["volumeClaimTemplates"]]
            template["spec"]["volumes"] = [{"name": name, "emptyDir": {}} for name in claims]
        metadata = template.get("metadata", {}) | {"name": f"pod-{number}"}
        pods.append({"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata})

    kubectl(*APPLY, "--filename=-", sending=listed(pods))
    assert len(kubectl("get", "pods", "--output=name").stdout.split()) == len(pods) > 0


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"livenesProbe": {}}, "unknown field"),
        ({"volumeMounts": [{"name": "missing", "mountPath": "/data"}]}, "Not found"),
        ({"resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}}, "less than or equal"),
    ],
)
def test_a_planted_fault_is_refused(kubectl, fault, complaint):
    (deployment,) = resources("Deployment")
    deployment["spec"]["template"]["spec"]["containers"][0].update(fault)
    done = kubectl(*APPLY, "--filename=-", sending=deployment, check=False)
    assert done.returncode and complaint in done.stderr


@pytest.mark.skipif(
    not os.environ.get("KUBERAY_CRDS"),
    reason="set KUBERAY_CRDS to ray-operator/config/crd/bases in a checkout of KubeRay",
)
def test_with_kuberays_crds_the_files_are_applied_as_they_are(kubectl):
    for plural in ("rayclusters", "rayjobs"):
        path = Path(os.environ["KUBERAY_CRDS"], f"ray.io_{plural}.yaml")
        kubectl("create", f"--filename={path}")  # They are too large for `apply`.
    eventually(lambda: kubectl("get", "rayclusters,rayjobs", check=False).returncode == 0, 120)

    files = f"--filename={DEPLOY / 'kubernetes'}"
    kubectl(*APPLY, files)
    assert len(kubectl("get", files, "--output=name").stdout.split()) == len(resources())
    kubectl("delete", files)

    (cluster,) = resources("RayCluster")
    cluster["spec"]["workerGroupSpecs"][0]["replicaCount"] = 2
    done = kubectl(*APPLY, "--filename=-", sending=cluster, check=False)
    assert done.returncode and "unknown field" in done.stderr

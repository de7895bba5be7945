"""The files in `deploy/`, parsed."""

import yaml

from support.monitoring import DEPLOY

DOCKERFILE = DEPLOY / "Dockerfile"
COMPOSE_FILES = [DEPLOY / "compose.yaml", DEPLOY / "compose.cuda.yaml"]


def resources(kind=None):
    paths = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
    found = [resource for path in paths for resource in yaml.safe_load_all(path.read_text())]
    return [resource for resource in found if kind in (None, resource["kind"])]


def named(key):
    """The value of every field called `key`, at any depth of any Kubernetes resource."""
    found, left = [], resources()
    while left:
        item = left.pop()
        if isinstance(item, dict):
            found += [item[key]] if key in item else []
            left += item.values()
        elif isinstance(item, list):
            left += item
    assert found, key
    return found


def containers():
    return [container for group in named("containers") for container in group]

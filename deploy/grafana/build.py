"""Writes the Grafana dashboards: `python deploy/grafana/build.py [FOLDER]`.

`dashboards` here is a link into the package, so that they ship in the wheel.
"""

import sys
from pathlib import Path

from cache_board import cache
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from serving_board import serving
from tenants_board import tenants

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards")
    for make in (cache, serving, tenants):
        text = JSONEncoder(sort_keys=True, indent=2).encode(make())
        (folder / f"{make.__name__}.json").write_text(text + "\n")

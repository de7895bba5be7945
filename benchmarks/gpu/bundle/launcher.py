"""What Python runs in a bundle's first part: it unpacks the source, and runs `check.py` there."""

import hashlib
import io
import os
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

first_part = Path(sys.argv[0]).absolute()
with zipfile.ZipFile(first_part) as archive:
    packed = archive.read("source.tar.gz")
digest = hashlib.sha256(packed).hexdigest()[:12]
source = Path.home() / ".cache" / "warmfleet" / f"source-{digest}"
if not source.exists():
    source.parent.mkdir(parents=True, exist_ok=True)
    draft = tempfile.mkdtemp(dir=source.parent)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(draft, filter="data")
    os.rename(draft, source)
check = source / "benchmarks" / "gpu" / "check.py"
defaults = [f"--bundle={first_part}", f"--out={Path.cwd() / 'gpu-results'}"]
os.execv(sys.executable, [sys.executable, check, *defaults, *sys.argv[1:]])

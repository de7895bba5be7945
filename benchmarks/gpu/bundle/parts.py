"""Finds the parts of a bundle that have arrived on this machine, and unpacks them.

The first part is a zip file that Python can run. It has the source, the packages that `LLM` needs,
and a manifest. Each other part is a tar file in pieces, which lie beside it. They may come one at
a time, and be taken away again: each is copied to the work folder when it is first seen.
"""

import hashlib
import importlib.util
import json
import os
import shutil
import sys
import tarfile
import zipfile

FIRST_PART = "warmfleet-gpu.pyz"
MANIFEST_VERSION = 1
# Without a bundle, a part counts as there if this module is.
_MODULES = {"serve": "ray", "vllm": "vllm", "flash-attn": "flash_attn"}
_PATHS = {"flash-attn": ["", "nvidia_cutlass_dsl/dsl_packages"]}  # which its .pth file would add
_VARIABLES = {"vllm": {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}}
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Bundle:
    """With no file at `first_part`, the environment's own packages are used."""

    def __init__(self, first_part, work):
        self._first_part, self._work = first_part.absolute(), work
        self._parts = {}  # for each, the digests of its pieces by their names
        if not first_part.exists():
            return
        with zipfile.ZipFile(first_part) as archive:
            manifest = json.loads(archive.read("manifest.json"))
        if manifest["version"] != MANIFEST_VERSION:
            sys.exit(f"{first_part} is from another release; run `make gpu-bundle` again.")
        if manifest["python"] != "{}.{}".format(*sys.version_info):
            print(f"{first_part} is for Python {manifest['python']}, so it is not used.")
            return
        self._parts = manifest["parts"]
        (work / "pieces").mkdir(exist_ok=True)
        for part, pieces in self._parts.items():
            for name in pieces if not self.folder(part).exists() else ():
                self._keep(name, pieces[name])

    def folder(self, part):
        """Where a part is unpacked. Another bundle's part has another folder."""
        if part == "weights" and part not in self._parts:
            return REAL_MODEL  # It is then downloaded, like any model.
        digest = hashlib.sha256(json.dumps(self._parts[part]).encode()).hexdigest()
        return self._work / f"{part}-{digest[:12]}"

    def obstacle(self, parts):
        """Says which of these parts is not here yet, if any."""
        for part in parts:
            if part in self._parts:
                if missing := self._missing(part):
                    return f"It needs {', '.join(missing)}."
            elif part in _MODULES and not importlib.util.find_spec(_MODULES[part]):
                return f"It needs the bundle's part `{part}`, or {_MODULES[part]} installed."
        return ""

    def environment(self, parts, source_paths):
        """Unpacks these parts and the first, and returns the variables that lead Python to them."""
        paths, variables = list(source_paths), {}
        for part in parts if "vllm" in parts else (*parts, "core"):  # vLLM has its own versions.
            if part in self._parts:
                self._unpack(part)
                paths += [self.folder(part) / each for each in _PATHS.get(part, [""])]
                variables |= _VARIABLES.get(part, {})
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        return variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def _missing(self, part):
        if self.folder(part).exists():
            return []
        return [
            name for name, digest in self._parts[part].items() if not self._kept(digest).exists()
        ]

    def _kept(self, digest):
        return self._work / "pieces" / digest

    def _keep(self, name, digest):
        """Copies a piece to the work folder, if it has arrived whole."""
        beside = self._first_part.with_name(name)
        if self._kept(digest).exists():
            return
        with zipfile.ZipFile(self._first_part) as archive:
            if name in archive.namelist():
                data = archive.read(name)
            elif beside.exists():
                data = beside.read_bytes()
            else:
                return
        if hashlib.sha256(data).hexdigest() != digest:
            print(f"{beside} is cut short, or from another bundle, so it is not used.")
            return
        draft = self._kept("draft")
        draft.write_bytes(data)
        draft.replace(self._kept(digest))

    def _unpack(self, part):
        folder = self.folder(part)
        if folder.exists():
            return
        pieces = [self._kept(digest) for digest in self._parts[part].values()]
        whole, draft = self._work / "whole.tar.gz", self._work / "unpacking"
        with whole.open("wb") as file:
            for piece in pieces:
                file.write(piece.read_bytes())
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        with tarfile.open(whole) as archive:
            archive.extractall(draft, filter="data")
        draft.rename(folder)
        for path in (whole, *pieces):
            path.unlink()

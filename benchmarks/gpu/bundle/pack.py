"""Packs what a GPU machine with no network needs for `gpu-check`: `make gpu-bundle`.

No file is over 50 MiB. Each part's packages are in the text file of its name, beside this one, and
`machine.py` lists what the machine must have itself. A part that is up to date is not packed again.
"""

import argparse
import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from parts import FIRST_PART, MANIFEST_VERSION, REAL_MODEL

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[3]
FURTHER_PARTS = ("serve", "weights", "vllm", "flash-attn")
PIECE_BYTES = (50 << 20) - 4096
_SOURCE = ("warmfleet", "benchmarks", "tests", "pyproject.toml")
_PLATFORMS = [f"manylinux_2_{minor}" for minor in range(39, 16, -1)]
_PLATFORMS += ["manylinux2014", "manylinux2010", "manylinux1"]
# Large, and never loaded by these benchmarks.
_LEFT_OUT = (
    "bin",
    "ray/jars",
    "ray/rllib",
    "ray/tune",
    "ray/train",
    "ray/serve",
    "ray/data",
    "ray/llm",
    "ray/dashboard/client",
    "pycountry/locales",
    "mistral_common/data/tekken*",
    "xgrammar/lib/*.a",
    "vllm/vllm-rs",
    "vllm/third_party/deep_gemm",
    "vllm/vllm_flash_attn/_vllm_fa2_C*",
)


def install(part, folder, python):
    subprocess.run(
        [
            *(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"),
            *("--only-binary=:all:", f"--python-version={python}", "--ignore-requires-python"),
            *(f"--platform={name}_x86_64" for name in _PLATFORMS),
            *(f"--target={folder}", f"--requirement={HERE / f'{part}.txt'}"),
        ],
        check=True,
    )
    for path in [path for pattern in _LEFT_OUT for path in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if part == "core":  # warmfleet asks for its own version.
        version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        (record := folder / f"warmfleet-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: warmfleet\nVersion: {version}\n")


def packed_part(part, python):
    if part == "weights":
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"]))
        return packed(folder, [path.name for path in folder.iterdir() if path.is_file()])
    with tempfile.TemporaryDirectory() as folder:
        install(part, Path(folder), python)
        return packed(Path(folder), [path.name for path in Path(folder).iterdir()])


def packed(folder, names):
    """Returns a compressed tar file. It follows links, such as those in `warmfleet/`."""

    def keep(member):
        return None if "__pycache__" in member.name else member

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6, dereference=True) as archive:
        for name in sorted(names):
            archive.add(folder / name, name, filter=keep)
    return buffer.getvalue()


def write_pieces(part, data, out):
    """Returns the digest of each piece, by its name."""
    for stale in out.glob(f"{part}.tar.gz.*"):
        stale.unlink()
    pieces = {}
    for number, start in enumerate(range(0, len(data), PIECE_BYTES)):
        name, piece = f"{part}.tar.gz.{number:02}", data[start : start + PIECE_BYTES]
        (out / name).write_bytes(piece)
        pieces[name] = hashlib.sha256(piece).hexdigest()
    return pieces


def recipe_of(part, python):
    """Returns a digest of all that decides a further part's content."""
    listed = REAL_MODEL if part == "weights" else (HERE / f"{part}.txt").read_text()
    return hashlib.sha256(repr((listed, python, _LEFT_OUT)).encode()).hexdigest()


def write_first_part(out, python, core, parts, recipes):
    parts = parts | {"core": {"core.tar.gz": hashlib.sha256(core).hexdigest()}}
    manifest = {"version": MANIFEST_VERSION, "python": python, "parts": parts, "recipes": recipes}
    with zipfile.ZipFile(out / FIRST_PART, "w") as archive:
        archive.write(HERE / "launcher.py", "__main__.py")
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("source.tar.gz", packed(ROOT, _SOURCE))
        archive.writestr("core.tar.gz", core)
    assert (out / FIRST_PART).stat().st_size <= PIECE_BYTES


def earlier_manifest(out):
    if not (out / FIRST_PART).exists():
        return {"recipes": {}, "parts": {}}
    with zipfile.ZipFile(out / FIRST_PART) as archive:
        return json.loads(archive.read("manifest.json"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-bundle", help="a folder")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--parts", nargs="*", default=FURTHER_PARTS, choices=FURTHER_PARTS)
    arguments = parser.parse_args()
    out, python = arguments.out, arguments.python
    out.mkdir(parents=True, exist_ok=True)

    earlier, parts, recipes = earlier_manifest(out), {}, {}
    for part in arguments.parts:
        recipes[part], pieces = recipe_of(part, python), earlier["parts"].get(part, {})
        is_current = earlier["recipes"].get(part) == recipes[part]
        if not (is_current and all((out / name).exists() for name in pieces)):
            pieces = write_pieces(part, packed_part(part, python), out)
        parts[part] = pieces

    write_first_part(out, python, packed_part("core", python), parts, recipes)

    for name in [FIRST_PART, *(name for part in arguments.parts for name in parts[part])]:
        print(f"{name:24}{(out / name).stat().st_size / 2**20:6.1f} MiB")
    print(f"On the GPU machine, with any of these in one folder: python3 {FIRST_PART} --out FOLDER")


if __name__ == "__main__":
    main()

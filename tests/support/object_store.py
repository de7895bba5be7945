"""`objects://`: a store with S3's limits, kept in a folder so that it outlives a killed process.

An object appears whole or not at all. There is no append, no rename, no lock and no directory. As
in s3fs, making a directory creates its bucket.
"""

import io
import os
import secrets
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec

FOLDER = "TEST_OBJECT_STORE"  # the variable that names it


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self._path = path

    def __exit__(self, kind, *_):
        if kind is None:
            staged = self._path.parent.with_name(secrets.token_hex(8))
            staged.write_bytes(self.getvalue())
            staged.replace(self._path)


class ObjectStore(fsspec.AbstractFileSystem):
    protocol = "objects"
    cachable = False

    def __init__(self):
        super().__init__()
        self._folder = Path(os.environ[FOLDER])
        self._folder.mkdir(exist_ok=True)

    def _file(self, path):
        return self._folder / quote(self._strip_protocol(path), safe="")

    def _bucket(self, path):
        return self._strip_protocol(path).partition("/")[0]

    def makedirs(self, path, exist_ok=False):
        self._file(self._bucket(path)).touch()

    def open(self, path, mode="rb", **options):
        if mode == "wb":
            self.info(self._bucket(path))
            return _Upload(self._file(path))
        assert mode == "rb", "an object can only be read or replaced"
        file = io.BytesIO(self._file(path).read_bytes())
        file.size = len(file.getvalue())
        return file

    def info(self, path):
        return {"name": path, "type": "file", "size": self._file(path).stat().st_size}

    def find(self, path):
        keys = map(unquote, os.listdir(self._folder))
        return sorted(key for key in keys if key.startswith(f"{self._strip_protocol(path)}/"))

    def rm_file(self, path):
        self._file(path).unlink()


fsspec.register_implementation("objects", ObjectStore)

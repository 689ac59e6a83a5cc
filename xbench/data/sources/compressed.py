"""Compressed shards, which cannot be read at random: knowing them, and saying how to decompress them."""

import posixpath
import re
import shlex
from pathlib import Path

from xbench.data.sources.storage import Storage
from xbench.errors import UserError

# By a file's first bytes: the program, and the suffix that it expects.
_FORMATS = {
    b"\x1f\x8b\x08": ("gzip", ".gz"),
    b"BZh91AY&SY": ("bzip2", ".bz2"),
    b"\xfd7zXZ\x00": ("xz", ".xz"),
    b"\x28\xb5\x2f\xfd": ("zstd", ".zst"),
}
_SUFFIX = re.compile(r"\.(tar\.(gz|bz2|xz|zst)|tgz)$")


def decompressed_name(name: str) -> str:
    return _SUFFIX.sub(".tar", name)


def refuse_if_compressed(storage: Storage, name: str, local_copy: Path) -> None:
    with local_copy.open("rb") as file:
        start = file.read(max(map(len, _FORMATS)))
    for magic, (program, suffix) in _FORMATS.items():
        if start.startswith(magic):
            path, where = (storage.path(name), "") if storage.is_local else (name, " where they are stored")
            raise UserError(
                f"{name} in {storage.root} is compressed with {program}, but a shuffle reads images at random, which "
                f"needs uncompressed tar files. Decompress the shards{where}: `{_command(path, program, suffix)}`."
            )


def _command(path: str, program: str, suffix: str) -> str:
    if named := _SUFFIX.search(path):
        return f"{program} -dk {shlex.quote(posixpath.dirname(path) or '.')}/*{named[0]}"
    renamed = shlex.quote(path + suffix)  # the programs go by the suffix
    return f"mv {shlex.quote(path)} {renamed} && {program} -d {renamed}"

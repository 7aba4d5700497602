"""Writes and reads a bundle's zip file. Nothing in one that is read is trusted."""

import hashlib
import json
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from pydantic import ValidationError

from bench_runner.core import units
from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import (
    MAX_BUNDLE_BYTES,
    MAX_BUNDLE_FILES,
    MAX_BUNDLE_GROWTH,
    MAX_BUNDLE_MANIFEST_BYTES,
    MAX_FREELY_GROWN_BUNDLE_BYTES,
)
from bench_runner.run.bundles.manifest import FORMAT, MANIFEST, RESULTS, Kind, Manifest, PackedFile

_BLOCK_BYTES = 2**20
_MOST_NAME_BYTES = 1024
_ENCRYPTED = 0x1  # among a member's flags
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile does not bound what the others expand to.
_FOREIGN_SPELLING = re.compile(r"[\\\x00-\x1f]|^[A-Za-z]:")


class Source(NamedTuple):
    """What one of a bundle's files is written from."""

    kind: Kind
    content: bytes | Path

    @property
    def size_bytes(self) -> int:
        if isinstance(self.content, Path):
            return self.content.stat().st_size
        return len(self.content)


def is_bundle(path: Path) -> bool:
    """Returns whether a file is meant as a bundle, and not as a parquet file."""
    if path.suffix.lower() == ".zip":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def is_safe_name(name: str) -> bool:
    """Returns whether a name stays within the folder that it is unpacked in, and has only one spelling."""
    if _FOREIGN_SPELLING.search(name) or len(name.encode(errors="replace")) > _MOST_NAME_BYTES:
        return False
    return not {"", ".", "..", ".git"}.intersection(name.split("/"))


def write_archive(path: Path, manifest: Manifest, sources: Mapping[str, Source]) -> None:
    """Writes a new bundle whole or not at all, and fills in the manifest's `files`."""
    _check_totals(path, count=len(sources) + 1, size_bytes=sum(source.size_bytes for source in sources.values()))
    with replacing(path, exclusive=True) as temporary:
        with zipfile.ZipFile(temporary, "w") as archive:
            for name, source in sorted(sources.items()):
                manifest.files[name] = _write_member(archive, name, source)
            text = json.dumps(manifest.model_dump(), indent=1)
            _write_member(archive, MANIFEST, Source("settings", text.encode()))
        with opened(temporary, shown_as=path):  # The sender is to learn of a limit, and not the colleague.
            pass


def _write_member(archive: zipfile.ZipFile, name: str, source: Source) -> PackedFile:
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFREG | 0o644) << 16
    if isinstance(source.content, bytes):
        archive.writestr(member, source.content, zipfile.ZIP_DEFLATED)
        digest = hashlib.sha256(source.content)
    else:  # Weights hardly shrink, so they are stored as they are.
        digest = hashlib.sha256()
        with source.content.open("rb") as file, archive.open(member, "w", force_zip64=True) as packed:
            for block in _blocks(file):
                digest.update(block)
                packed.write(block)
    return PackedFile(kind=source.kind, size_bytes=member.file_size, sha256=digest.hexdigest())


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def _check_totals(path: Path, count: int, size_bytes: int) -> None:
    if count > MAX_BUNDLE_FILES:
        raise UsageError(f"{path} has {count:,} files, and the limit is {MAX_BUNDLE_FILES:,}.")
    if size_bytes > MAX_BUNDLE_BYTES:
        raise UsageError(f"{path} holds {units.size(size_bytes)}, and the limit is {units.size(MAX_BUNDLE_BYTES)}.")


@contextmanager
def opened(path: Path, shown_as: Path | None = None) -> Iterator["Archive"]:
    """Yields a bundle whose names and sizes are in order. Only its manifest has been read."""
    shown = shown_as or path
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {shown}: {error.strerror}.") from None
    with file:
        with _refusing_damage(shown):
            archive = zipfile.ZipFile(file)
        yield Archive(shown, archive, packed_bytes=path.stat().st_size)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, RecursionError, OSError):
        raise damaged(path, "it is cut short or changed, or is no zip file") from None


def damaged(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} is damaged: {reason}. Ask for the bundle again.")


class Archive:
    """An open bundle."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, packed_bytes: int) -> None:
        self.path = path
        self._archive = archive
        members = archive.infolist()
        self.size_bytes = sum(member.file_size for member in members)
        _check_totals(path, count=len(members), size_bytes=self.size_bytes)
        if self.size_bytes > max(MAX_FREELY_GROWN_BUNDLE_BYTES, MAX_BUNDLE_GROWTH * packed_bytes):
            raise UsageError(
                f"{path} would unpack to {units.size(self.size_bytes)}, "
                f"and the limit is {MAX_BUNDLE_GROWTH} times its own size."
            )
        self._sizes: dict[str, int] = {}
        for member in members:
            self._add_member(member)
        text = self._read_manifest()
        self.id = hashlib.sha256(text).hexdigest()[:12]  # The manifest has the hash of every other file.
        self.manifest = self._parse_manifest(text)
        self._check_listing()
        self._check_code()

    def verify(self) -> None:
        """Reads every file, and raises UsageError for one that is not as it was packed."""
        for name, packed in self.manifest.files.items():
            digest = hashlib.sha256()
            with _refusing_damage(self.path), self._archive.open(name) as member:
                for block in _blocks(member):
                    digest.update(block)
            if digest.hexdigest() != packed.sha256:
                raise damaged(self.path, f"{name} is not the file that was packed")

    def read(self, name: str) -> bytes:
        with _refusing_damage(self.path), self._archive.open(name) as member:
            return b"".join(_blocks(member))

    def extract(self, name: str, target: Path) -> None:
        with self._archive.open(name) as member, target.open("xb") as file:
            shutil.copyfileobj(member, file)

    def _check_name(self, name: str) -> None:
        if not is_safe_name(name):
            raise UsageError(f"{self.path} is refused: the path {name[:200]!r} may lead out of its folder.")

    def _add_member(self, member: zipfile.ZipInfo) -> None:
        name = member.orig_filename
        self._check_name(name.removesuffix("/"))
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise UsageError(f"{self.path} is refused: {name} is a link or a device, which no bundle holds.")
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
            raise damaged(self.path, f"{name} is encrypted, or compressed by another method than deflate")
        if name in self._sizes:
            raise damaged(self.path, f"it holds {name} twice")
        if not member.is_dir():
            self._sizes[name] = member.file_size

    def _read_manifest(self) -> bytes:
        if MANIFEST not in self._sizes:
            raise UsageError(f"{self.path} has no {MANIFEST}, so `bench-runner bundle` did not write it.")
        if self._sizes.pop(MANIFEST) > MAX_BUNDLE_MANIFEST_BYTES:
            limit = units.size(MAX_BUNDLE_MANIFEST_BYTES)
            raise UsageError(f"The {MANIFEST} of {self.path} is past the limit of {limit}. Bundle fewer experiments.")
        return self.read(MANIFEST)

    def _parse_manifest(self, text: bytes) -> Manifest:
        with _refusing_damage(self.path):
            content = json.loads(text)
        stated_format = content.get("format") if isinstance(content, dict) else None
        if isinstance(stated_format, int) and stated_format > FORMAT:
            raise UsageError(f"{self.path} has format {stated_format}, so it needs a newer bench-runner.")
        try:
            return Manifest.model_validate(content)
        except ValidationError:
            raise damaged(self.path, f"its {MANIFEST} has the wrong form") from None

    def _check_listing(self) -> None:
        listed = {name: packed.size_bytes for name, packed in self.manifest.files.items()}
        for name in (RESULTS, *listed):
            self._check_name(name)
            if name not in self._sizes:
                raise damaged(self.path, f"{name} is missing")
        for name, size_bytes in self._sizes.items():
            if listed.get(name) != size_bytes:
                raise damaged(self.path, f"{name} was added or changed")

    def _check_code(self) -> None:
        """Checks the names that become folders and links, and that nothing is to be written through a link."""
        all_code = self.manifest.code
        folders = [name for code in all_code for name in code.folders]
        links = [name for code in all_code for name in code.links]
        others = list(self.manifest.left_out)
        for code in all_code:
            others += [*code.links.values(), *code.checkouts]
            others += [name for paths in code.absolute_paths.values() for name in paths.values()]
            if not self._sizes.keys() >= {*code.files, *code.absolute_paths}:
                raise damaged(self.path, "a file of its code is missing")
        for name in (*folders, *links, *others):
            self._check_name(name)
        leaves = [MANIFEST, *self._sizes, *links]
        parents = {str(parent) for name in (*leaves, *folders) for parent in PurePosixPath(name).parents}
        if len(set(leaves)) < len(leaves) or parents.union(folders).intersection(leaves):
            raise damaged(self.path, "it uses one name for two things")
        if not {experiment.code for experiment in self.manifest.experiments} <= {None, *range(len(all_code))}:
            raise damaged(self.path, "the code of an experiment is missing")

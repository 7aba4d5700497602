"""Where a side's code is to come from, and the check that it really came from there."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench_runner.comparing.commits import Repository
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.protocol import ImportedModule

_MOST_UNTRACKED_NOTES = 3


@dataclass(frozen=True)
class Origin:
    """A checkout's working tree, or one commit of its repository."""

    checkout: Path
    commit: str | None = None
    ref: str | None = None  # the commit as it was typed
    is_named: bool = False  # by the user, and not only as the counterpart of a side that is
    other_checkouts: tuple[Path, ...] = ()  # of the same project
    import_from: tuple[str, ...] = ()  # folders within the checkout
    carried: tuple[str, ...] = ()  # files that a commit takes from the working tree

    def as_json(self) -> Tree:
        paths = {"checkout": str(self.checkout), "other_checkouts": list(map(str, self.other_checkouts))}
        return asdict(self) | paths

    @classmethod
    def from_json(cls, content: Tree) -> "Origin":
        return cls(
            checkout=Path(content["checkout"]),
            commit=content["commit"],
            ref=content["ref"],
            is_named=content["is_named"],
            other_checkouts=tuple(map(Path, content["other_checkouts"])),
            import_from=tuple(content["import_from"]),
            carried=tuple(content["carried"]),
        )

    def unpack(self, parent: Path) -> Path:
        """Returns a new folder in `parent` with the commit's files and the carried ones."""
        assert self.commit
        folder = Repository(self.checkout).unpack(self.commit, parent)
        for name in self.carried:
            copy = folder / name
            if copy.parent.resolve().is_relative_to(folder):  # Or it links to the working tree already.
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy(self.checkout / name, copy)
        return folder

    def check(self, side: str, folder: Path, imported: Sequence[ImportedModule], has_own_files: bool) -> list[str]:
        """Raises UsageError unless the imported code came from `folder`, which has this origin's files.

        Returns a note on each file that came from the working tree in place of the commit.
        """
        expected = f"{side} was to run {self}"
        untracked = []
        has_imported_from_folder = False
        for module in imported:
            file = Path(module["file"])
            real_file = file.resolve()
            if real_file.is_relative_to(folder):
                is_carried = self.commit and str(real_file.relative_to(folder)) in self.carried
                has_imported_from_folder |= not is_carried
            elif self.commit and file.is_relative_to(folder):
                untracked.append(file.relative_to(folder))
            elif root := self._import_root_for(module, real_file, folder):
                raise UsageError(
                    f"{expected}, but it imported {module['module']} from {real_file}, as an install of the "
                    f"project or PYTHONPATH has it do. Add --import-from {root}"
                )
        if self.is_named and not (has_imported_from_folder or has_own_files):
            raise UsageError(f"{expected}, but it imported no code from there. Is the model committed in it?")
        if not self.commit:
            return []
        built = [file for file in untracked if file.suffix != ".py"]
        if built and Repository(self.checkout).changes_native_code(self.commit):
            raise UsageError(
                f"{expected}, but {built[0]} was built from other sources than it has. "
                f"Build that commit in a folder of its own, and give --{side.lower()}-checkout."
            )
        return [
            *(
                f"{file} is not in git, so the working tree's was imported."
                for file in untracked[:_MOST_UNTRACKED_NOTES]
            ),
            *(f"{name} was carried over from the working tree." for name in self.carried),
        ]

    def _import_root_for(self, module: ImportedModule, real_file: Path, folder: Path) -> Path | None:
        """The folder of the checkout that the module should have come from. None if it is no part of the project."""
        if module["twin_root"]:
            return Path(module["twin_root"]).relative_to(folder)
        holder = next((top for top in (self.checkout, *self.other_checkouts) if real_file.is_relative_to(top)), None)
        if holder is None or not (holder / ".git").exists():
            return None
        depth = module["module"].count(".")
        if real_file.stem == "__init__":
            depth += 1
        root = real_file.parents[depth]
        if root.is_relative_to(holder):
            return root.relative_to(holder)
        return Path()

    def __str__(self) -> str:
        if not self.commit:
            return str(self.checkout)
        if self.ref and not self.commit.startswith(self.ref):
            return f"{self.commit[:7]} ({self.ref})"
        return self.commit[:7]

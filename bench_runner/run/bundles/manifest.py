"""A bundle's `bundle.json`, which says what the other files are. A *name* is a file's path within the bundle."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1
MANIFEST = "bundle.json"
RESULTS = "results.parquet"

# In a bundle's configs, these stand in place of the sender's folders.
IN_BUNDLE = "/BUNDLE/"  # before a name
DATA_SET = "/DATA_SET/"  # before a data set's number

Kind = Literal["results", "packages", "code", "settings", "weights", "input"]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class PackedFile(_Part):
    kind: Kind
    size_bytes: int
    sha256: str


class PackedExperiment(_Part):
    signature: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    config: dict[str, Any]
    code: Annotated[int, Field(ge=0)] | None  # its place in `Manifest.code`
    run_ids: list[str]  # of its rows in the results


class PackedCode(_Part):
    """One version of the user's code, from which the colleague's store gets a snapshot."""

    folders: list[str] = []  # all of them, also the empty ones
    files: list[str] = []  # those that the snapshot holds
    checkouts: dict[str, dict[str, Any]] = {}  # the git columns, by folder
    links: dict[str, str] = {}  # in the working folder, to each package that was imported from elsewhere
    absolute_paths: dict[str, dict[str, str]] = {}  # for each file that spells some, the name that each stands for


class DataSet(_Part):
    """Data that experiments read, and that the colleague must have a copy of."""

    key: str  # the override that gives the copy
    name: str
    digest: str
    stamp: str | None = None  # of the contents, where the digest covers only names and sizes


class Manifest(_Part):
    format: int = FORMAT
    bench_runner_version: str
    sweep_id: str | None
    sweep_name: str | None
    experiments: Annotated[list[PackedExperiment], Field(min_length=1)]
    code: list[PackedCode]
    data_sets: list[DataSet]
    downloads: list[str]  # the models that come from a hub, with their revisions
    variables: list[str]  # of the environment, which the configs refer to
    packages: dict[str, str]  # versions
    left_out: dict[str, str]  # the reason for each name that a config or the code may ask for in vain
    notes: list[str]
    files: dict[str, PackedFile] = {}

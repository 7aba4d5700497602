"""What `FindingsObserver` sends from inside the script to the rules. Times are sums over the timed steps."""

from dataclasses import dataclass, field

from bench_runner.scripts.place import Place


@dataclass(frozen=True)
class StackEntry:
    """A frame around a module's call."""

    file: str
    line: int
    is_users: bool
    call_end: tuple[int, int] | None = None  # the line and column at which its running call ends


@dataclass(frozen=True)
class Saving:
    """The part of a call's time that a change saved, over several interleaved rounds. A loss is negative."""

    median: float
    least: float


@dataclass(kw_only=True)
class Trials:
    """What came of making one call again, with changes. A field is None if that was not tried, or failed."""

    no_grad: Saving | None = None
    activation_bytes: int | None = None  # that one call keeps for a backward pass
    needs_gradients: bool | None = None  # as a model does that differentiates within its call
    eval_mode: Saving | None = None
    differs_in_eval_mode: bool | None = None
    batched: Saving | None = None  # for each item
    batch_size: int | None = None
    can_batch: bool | None = None
    unpadded: Saving | None = None
    can_unpad: bool | None = None
    fewer_threads: Saving | None = None
    threads: int | None = None  # that `fewer_threads` used
    no_anomaly_detection: Saving | None = None


@dataclass(frozen=True, kw_only=True)
class Padding:
    fraction: float  # of all positions
    length: int  # the mean of the padded rows
    is_fixed: bool  # every batch has the same length
    is_marked: bool  # by a mask or a pad token, and not just by zeros


@dataclass(kw_only=True)
class Site:
    """The calls of one module from one line, in one mode."""

    name: str
    place: Place
    stack: list[StackEntry] = field(default_factory=list)  # of the first call, the innermost first
    is_on_cpu: bool = True
    is_training: bool = False
    training_layers: list[str] = field(default_factory=list)  # the classes that compute otherwise in eval mode
    has_dropout: bool = False
    is_compiled: bool = False
    detects_anomalies: bool = False
    threads: int = 1
    calls: int = 0  # in the steps that were observed, like the other counts
    repeats: int = 0  # the calls in all other steps
    time_s: float = 0.0
    instances: int = 0  # of the module's class
    sampled_calls: int = 0  # those that the samples of the inputs stand for
    single_calls: int = 0  # those of them with one item
    backward_rounds: int = 0  # the stretches between backward passes in which it was called
    update_rounds: int = 0  # the same, between optimizer steps
    graphs: int = 0  # the sampled calls whose results could be differentiated
    recent_graphs: int = 0  # those since the last backward pass
    used_graphs: int = 0  # those that a backward pass reached
    takes_graph: bool = False  # an input requires gradients
    gets_gradients: bool = False  # a parameter had one after a backward pass
    padding: Padding | None = None
    trials: Trials = field(default_factory=Trials)

    @property
    def all_calls(self) -> int:
        return self.calls + self.repeats

    @property
    def is_trained(self) -> bool:
        return self.used_graphs > 0

    @property
    def unused_graphs(self) -> int:
        if not self.is_trained:
            return self.graphs
        return max(0, self.graphs - self.used_graphs - self.recent_graphs)


@dataclass(kw_only=True)
class Loader:
    """The DataLoaders that one line makes."""

    place: Place  # of that line, or of the loop if the user's code does not make them
    loops: list[Place]  # that fetch from them
    workers: int = 0
    is_persistent: bool = False
    pins_memory: bool = False
    batch_size: int | None = None
    instances: int = 1
    batches: int = 0
    wait_s: float = 0.0
    cpu_s: float = 0.0  # of the waiting thread
    restarts: int = 0  # the epochs that began
    restart_wait_s: float = 0.0  # for their first batches
    busy_cores: float = 0.0  # that its workers use


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    place: Place | None  # None if no line of the user's is involved
    reason: str


@dataclass(frozen=True, kw_only=True)
class Recompiles:
    """A function that torch.compile compiled again."""

    function: str
    place: Place | None
    reason: str
    count: int
    repeats: int  # the most recompiles that had the same reason
    compiles: list[tuple[float, float]]  # for each, the seconds from its end to the run's end, and its duration


@dataclass(kw_only=True)
class Observed:
    cores: int = 1
    local_ranks: int = 1  # that share those cores
    backward_passes: int = 0
    optimizer_steps: int = 0
    sites: list[Site] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompiles] = field(default_factory=list)

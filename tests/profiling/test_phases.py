"""Steps and phases of scripts whose times are known exactly."""

import inspect
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from bench_runner.profiling.findings.observer import FindingsObserver
from bench_runner.profiling.inside import watcher
from bench_runner.profiling.inside.observer import Observer
from tests.profiling.watching import Net, SlowOptimizer, Stopped, _Time, loader, phases_ms, spend, watch

pytestmark = pytest.mark.quick
X = torch.ones(1, 2)


class SlowToMove(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to:
            spend(2)
            return X
        return super().__torch_function__(function, types, args, kwargs)


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def training(batches=10):
    spend(700)
    net = Net()
    optimizer = SlowOptimizer(net.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    for batch in loader(batches):
        batch = batch.as_subclass(SlowToMove).to("cpu")
        optimizer.zero_grad()
        nn.MSELoss()(net(batch), batch).backward()
        optimizer.step()
        schedule.step()
        spend(5)
        spend(1)
    spend(900)


TRAINING_MS = {"loader": 4, "transfer": 2, "forward": 10, "backward": 20, "optimizer": 3, "other": 6}


@pytest.mark.parametrize("batches", [2, 3, 10])
def test_a_training_step_has_its_six_phases(batches):
    profile = watch(lambda: training(batches))
    assert phases_ms(profile) == TRAINING_MS
    assert profile.steps == batches
    assert profile.startup_s == pytest.approx(0.706)
    assert profile.ending_s == pytest.approx(0.906)


def test_modules_and_lines_have_their_shares():
    profile = watch(training)
    net, loss = profile.modules
    assert (net.name, net.calls, net.shapes, net.parameters) == ("Net", 10, [[[1, 2]]], 6)
    assert (net.file, net.line) == (__file__, line_with(training, "net(batch)"))
    assert net.share == pytest.approx(10 / 45)
    assert (loss.name, loss.calls) == ("MSELoss", 10)
    assert [line.code for line in profile.lines] == ["spend(5)", "spend(1)"]
    assert [line.share for line in profile.lines] == pytest.approx([5 / 45, 1 / 45])


def test_a_script_is_stopped_between_two_steps():
    profile = watch(lambda: training(1000), seconds=0.44)
    assert not profile.has_finished
    assert (profile.steps, profile.modules[0].calls) == (10, 10)
    assert phases_ms(profile) == TRAINING_MS


def test_accumulated_batches_are_one_step():
    def script():
        net = Net()
        teacher = Net(forward_ms=1)
        optimizer = SlowOptimizer(net.parameters())
        for index, batch in enumerate(loader(12)):
            with torch.no_grad():
                target = teacher(batch)
            (net(batch) - target).sum().backward()
            if index % 3 == 2:
                optimizer.step()

    profile = watch(script)
    assert profile.steps == 4
    assert phases_ms(profile) == {"loader": 12, "forward": 33, "backward": 60, "optimizer": 3}
    assert [module.name for module in profile.modules] == ["Net_2", "Net"]


def test_a_gans_two_updates_are_one_step():
    def script():
        generator = Net(1, 2)
        critic = Net(10, 20)
        optimizers = [SlowOptimizer(net.parameters()) for net in (critic, generator)]

        def judge(batch):
            critic(batch).sum().backward()

        for _ in range(5):
            judge(X)
            fake = generator(X)
            judge(fake.detach())
            optimizers[0].step()
            judge(fake)
            optimizers[1].step()

    profile = watch(script)
    assert profile.steps == 5
    assert phases_ms(profile) == {"forward": 31, "backward": 62, "optimizer": 6}


def test_each_call_of_a_closure_is_a_step_and_not_the_optimizers_time():
    evaluations = []

    def script():
        net = Net()
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3, lr=0.01)

        def closure():
            evaluations.append(None)
            spend(7)
            optimizer.zero_grad()
            loss = net(X).square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    profile = watch(script)
    assert profile.steps == len(evaluations) > 2
    assert phases_ms(profile) == {"forward": 10, "backward": 20, "other": 7}


@pytest.mark.parametrize(("steps", "step_ms"), [(1, 9010), (5, 10)])
def test_a_step_that_is_cut_off_counts_only_if_it_is_the_first(steps, step_ms):
    def script():
        net = Net()
        for _ in range(steps):
            net(X)
        spend(9000)
        raise Stopped

    profile = watch(script, seconds=1)
    assert sum(phases_ms(profile).values()) == step_ms
    assert len(profile.notes) == 1


def test_a_cell_that_is_unrolled_before_one_backward_pass_is_one_step():
    def script():
        cell = Net(1, 2)
        optimizer = SlowOptimizer(cell.parameters())
        for _ in range(4):
            state = X
            for _ in range(5):
                state = cell(state)
            state.sum().backward()
            optimizer.step()

    assert phases_ms(watch(script)) == {"forward": 5, "backward": 10, "optimizer": 3}


def test_training_without_an_optimizer_has_steps():
    def script():
        net = Net()
        for _ in range(4):
            net.zero_grad()
            net(X).sum().backward()
            spend(1)

    assert phases_ms(watch(script)) == {"forward": 10, "backward": 20, "other": 1}


def test_validation_after_an_unfinished_accumulation_has_its_own_steps():
    def script():
        net = Net()
        optimizer = SlowOptimizer(net.parameters())
        for index, batch in enumerate(loader(5)):
            net(batch).sum().backward()
            if index % 2:
                optimizer.step()
        with torch.no_grad():
            for batch in loader(6):
                net(batch)

    assert watch(script).timed_steps == 2 + 5


def test_several_modules_in_a_loop_are_one_step_and_a_slow_first_call_is_start_up():
    def script():
        encoder = Net(5000)
        decoder = Net(4)
        encoder(X)
        encoder.forward_ms = 6
        for _ in range(5):
            decoder.forward(encoder(x=X))
            spend(2)

    profile = watch(script)
    assert phases_ms(profile) == {"forward": 10, "other": 2}
    assert profile.startup_s == pytest.approx(5.012)
    assert profile.watched_s == pytest.approx(0.046)


def test_a_single_call_is_a_step():
    def script():
        Net()(next(iter(loader(3))))
        spend(50)

    profile = watch(script)
    assert phases_ms(profile) == {"loader": 4, "forward": 10}
    assert profile.notes


class Transform(nn.Module):
    def forward(self, x):
        spend(1)
        return x


def test_a_transform_is_the_loaders_time_or_start_up_and_makes_no_step():
    def script():
        transform = Transform()
        prepared = [transform(X) for _ in range(20)]
        net = Net()
        for batch in torch.utils.data.DataLoader(prepared[:5], collate_fn=lambda items: transform(items[0])):
            net(batch)

    profile = watch(script)
    assert profile.steps == 5
    assert phases_ms(profile) == {"loader": 1, "forward": 10}


def test_what_comes_before_the_model_counts_in_every_step():
    def script():
        transform = Transform()
        net = Net()
        optimizer = SlowOptimizer(net.parameters())
        for batch in loader(3):
            batch = transform(batch)
            optimizer.step(lambda batch=batch: net(batch).sum().backward())

    assert phases_ms(watch(script)) == {"loader": 4, "forward": 11, "backward": 20, "optimizer": 3}


def test_a_step_may_have_any_number_of_spans():
    def script():
        net = Net()
        for _ in range(3):
            for _ in range(2):
                for _ in range(2500):
                    X.to("cpu")
                    spend(0.001)
            net(X)

    assert phases_ms(watch(script)) == {"forward": 10, "other": 5}


def test_a_model_without_weights_has_steps():
    def script():
        model = Transform()
        for _ in range(5):
            model(X)

    assert watch(script).steps == 5


def batches():
    for _ in range(5):
        spend(4)
        yield X


class Batch:
    def to(self, device):
        spend(2)
        return X


def test_only_the_iterator_that_feeds_the_model_is_the_loader():
    def with_for():
        net = Net()
        for _ in batches():
            net(Batch().to("cpu"))
            for _ in batches():
                pass

    def with_next():
        net = Net()
        iterator = batches()
        for _ in range(5):
            batch = next(iterator)
            net(batch)
            list(batches())

    assert phases_ms(watch(with_for)) == {"loader": 4, "transfer": 2, "forward": 10, "other": 20}
    assert phases_ms(watch(with_next)) == {"loader": 4, "forward": 10, "other": 20}


def test_a_generator_that_calls_the_model_is_no_loader():
    def results(net):
        for _ in range(5):
            spend(3)
            yield net(X)

    def script():
        for _ in results(Net()):
            pass

    assert phases_ms(watch(script)) == {"forward": 10, "other": 3}


def test_a_modules_method_may_hold_the_whole_loop():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def fit(self, x):
            optimizer = SlowOptimizer(self.parameters())
            for _ in range(4):
                self.learn(self.net(x), optimizer)
                spend(1)

        def learn(self, y, optimizer):
            y.sum().backward()
            optimizer.step()

    profile = watch(lambda: Learner().fit(X))
    assert phases_ms(profile) == {"forward": 10, "backward": 20, "optimizer": 3, "other": 1}


def test_each_thread_has_its_own_steps():
    def request(net):
        net(X)
        spend(5)

    def in_a_pool():
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(request, [Net()] * 6))

    def in_new_threads():
        net = Net()
        for _ in range(6):
            thread = threading.Thread(target=request, args=(net,))
            thread.start()
            thread.join()

    assert phases_ms(watch(in_a_pool)) == {"forward": 10, "other": 5}
    profile = watch(in_new_threads)
    assert (profile.steps, profile.modules[0].share) == (6, 1)


class SlowInspector(Observer):
    def __init__(self):
        self.asked = 0
        self.events = []

    def wants_inspection(self, steps, elapsed_s):
        self.asked += 1
        return self.asked in (1, 4)

    def begin_inspection(self):
        spend(1000)
        self.events.append("begin")

    def inspect_call(self, call, name, proceed):
        spend(1000)
        self.events.append(name)
        return proceed()

    def end_inspection(self):
        spend(1000)
        self.events.append("end")

    def result(self):
        return None


@pytest.mark.parametrize(("batches", "inspections"), [(2, 1), (4, 2), (10, 2)])
def test_inspections_change_no_figure(batches, inspections):
    inspector = SlowInspector()
    profile = watch(lambda: training(batches), inspector=inspector)
    assert inspector.events == ["begin", "Net", "MSELoss", "end"] * inspections
    assert phases_ms(profile) == TRAINING_MS
    assert profile.timed_steps == batches - inspections
    assert profile.modules[0].time_s == pytest.approx(0.01 * batches)
    assert profile.watched_s == pytest.approx(0.045 * batches - 0.012)


def test_a_frozen_module_can_be_observed():
    def script():
        frozen = torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval()))
        for _ in range(3):
            frozen.forward(X)
            spend(1)

    profile = watch(script, findings=FindingsObserver())
    assert (profile.modules[0].name, profile.modules[0].calls, profile.notes) == ("Linear", 3, [])


def test_an_observers_fault_costs_only_its_own_part():
    class Faulty(SlowInspector):
        def on_call(self, call, name, place):
            raise KeyError("ours")

    profile = watch(training, faulty=Faulty())
    assert phases_ms(profile) == TRAINING_MS
    assert "KeyError: 'ours'" in profile.notes[0]


class FakeGpu:
    """Runs what is queued after the host has gone on. An event's time is when the queue reaches it."""

    def __init__(self):
        self.busy_until_s = 0.0
        self.waits = 0

    def launch(self, milliseconds):
        self.busy_until_s = max(self.busy_until_s, _Time.now_s) + milliseconds / 1000

    def wait(self):
        spend(max(0, self.busy_until_s - _Time.now_s) * 1000)

    def record(self):
        time_s = max(self.busy_until_s, _Time.now_s)
        event = mock.Mock(time_s=time_s, query=lambda: _Time.now_s >= time_s)
        event.elapsed_time = lambda end: (end.time_s - time_s) * 1000
        event.synchronize = lambda: setattr(self, "waits", self.waits + 1)
        return event


def test_a_gpus_time_goes_to_the_phase_that_queued_it():
    gpu = FakeGpu()

    class Queues(nn.Module):
        def forward(self, x):
            gpu.launch(30)

    def script():
        model = Queues()
        x = mock.Mock(spec=torch.Tensor, device=torch.device("cuda"), is_nested=False, shape=(1,))
        for _ in range(6):
            model(x)
            spend(20)  # while the GPU works
            gpu.wait()
            spend(4)
        assert gpu.waits == 0

    with mock.patch.object(watcher, "CudaEvents", lambda device: gpu.record):
        assert phases_ms(watch(script)) == {"forward": 30, "other": 4}


class Counting(Observer):
    def __init__(self):
        self.seen = Counter()
        self.repeats = Counter()
        self.time_s = 0.0

    def on_return(self, call, name, place, result, duration_s, is_timed):
        self.seen[torch.is_grad_enabled()] += 1
        self.time_s += duration_s

    def on_repeats(self, kind, calls, time_s):
        self.repeats[kind[-1]] += calls
        self.time_s += time_s

    def result(self):
        return None


def test_observers_see_few_steps_of_a_quick_loop_but_each_new_kind_of_call_and_the_right_totals():
    def script():
        net = Net()
        for step in range(1010):
            with torch.set_grad_enabled(step < 1000):
                net(X)
            spend(2000 * (step == 777))

    observer = Counting()
    profile = watch(script, counting=observer)
    assert 100 < observer.seen[True] < 150 and observer.seen[False] == 10
    assert observer.seen + observer.repeats == {True: 1000, False: 10}
    assert observer.time_s == pytest.approx(10.1)
    assert profile.step_phases_s["other"] == pytest.approx(2 / 1008)

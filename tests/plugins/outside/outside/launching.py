import multiprocessing

from bench_runner.plugins.launch import Launcher, in_groups, planned_rows, run_job, sweep_rows


class Forked(Launcher):
    """A process for each group."""

    def run(self, sweep, tasks, earlier):
        self.listener.sweep_started(sweep.id, planned_rows(tasks, sweep.id))
        for group in in_groups(tasks):
            job = multiprocessing.get_context("spawn").Process(target=run_job, args=(self.store, sweep.id, group))
            job.start()
            job.join()
            for row in sweep_rows(self.store, sweep):
                if row["position"] in [task.position for task in group]:
                    self.listener.benchmark_finished(row)

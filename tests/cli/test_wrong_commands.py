import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import torch

from bench_runner.cli.main import main
from tests.harness import QUICK, ROOT, known, write


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precison=bf16", "Unknown key precison. Did you mean precision?"),
        ("+precison=bf16", "Did you mean precision?"),
        ("precision=bf61", "Did you mean bf16?"),
        ("timng.warmup=1", "Did you mean timing.warmup?"),
        ("lr=0.1", "Did you mean suite.train.lr or suite.pipeline.lr?"),
        ("model=waveunet model.widht=3", "Did you mean model.width?"),
        ("model=htdemucs model.kwargs.channels=3", "write +model.kwargs.channels="),
        ("batch_size=0", "greater than or equal to 1"),
        ("batch_size=true", "give a number"),
        ("batch_size=1.5", "batch_size=1.5 is not valid"),
        ("chunk_size=abc", "seconds (7.8s)"),
        ("chunk_size=7.8", "seconds (7.8s)"),
        ("chunk_size=0s", "more than zero"),
        ("chunk_size=4s", "takes images"),
        ("model=waveunet chunk_size=8x8", "takes audio"),
        ("device=gpu", "Did you mean cuda?"),
        ("timing.iterations=0", "auto, or a whole number from 1"),
        ("timeout_s=nan", "finite"),
        ("suite.train.optimizer=adamm", "Did you mean adam?"),
        ("suite=inference suite.train.lr=1", "does not run train"),
        ("suite=train suite.train.batch_size=2 batch_size=4", "batch_size has no effect"),
        ("suite=track", "needs a separation model"),
        ("model=waveunet suite=track suite.track.overlap=1", "less than 1"),
        ("model.checkpoint=absent.ckpt", "absent.ckpt does not exist"),
        ("model=custom model.target=a:b model.input={shape:[batch],dtype:int64}", "dtype and high"),
        ("model.loss=l1", "Use cross_entropy, model or file.py:name"),
        ("batch_size=1,2", "add -m"),
        ("-m batch_size=1,0", "greater than or equal to 1"),
        ("-m name=a,b", "takes one value"),
        ("-m batch_size=range(1,10000001)", "10,000,000 points, and the limit is 100,000"),
        ("-m batch_size=range(1,1001) seed=range(10000)", "10,000,000 points, and the limit is 100,000"),
        ("-m seed=range(0,inf)", "finite numbers"),
        ("-m seed=sort(range(nan))", "finite numbers"),
        ("-m seed=range(0,1,1e-320)", "the limit is 100,000"),
        ("timeout_s=9999999", "the limit is 2,000,000. For no time limit, set timeout_s=null"),
        ("threads=100000", "the limit is 1,024"),
        ("suite.train.threads=100000", "the limit is 1,024"),
        ("suite=loader data.workers=100000", "the limit is 512"),
        ("suite=loader data.prefetch_factor=100000", "the limit is 1,024"),
        *(
            (f"{key}={2**63}", "the limit is 9,223,372,036,854,775,807")
            for key in ("batch_size", "suite.train.batch_size", "chunk_size", "timing.iterations", "model.num_classes")
        ),
        ("model.checkpoint=~no-such-user/a.pt", "a home folder that does not exist"),
        ("show output_dir=~no-such-user", "a home folder that does not exist"),
        ("-m seed=interval(0,1)", "use range()"),
        ("batch_size=${nope}", "'nope' not found"),
        ("batch_size = 2", "without spaces"),
        ("hydra.run.dir=x output_dir=y", "both name the store"),
        ("--config-dir nowhere", "not a folder"),
        ("model=custom", "model.target is required"),
        ("model=custom model.target=net.py model.input=[4]", "file.py:name"),
        ("model=custom model.target=net.py:build model.input=[4]", "net.py does not exist"),
        ("model=custom model.target=a:b model.input=[batch,chunk]", "give chunk_size"),
        ("model=custom model.target=a:b model.input=[4] batch_size=2", "no axis named batch"),
        ("model=custom model.target=a:b model.input=[batch,chnk]", "the words batch and chunk"),
        ("shwo", "Did you mean show?"),
        ("show", "holds no results"),
        ("show batch_size=2", "only output_dir"),
        ("reproduce", "Name a signature"),
    ],
)
def test_exit_2_with_the_cause_before_anything_runs(capfd, line, message):
    assert main(line.split()) == 2
    result = capfd.readouterr()
    assert message in result.err
    assert result.out == "" and not Path("outputs").exists()


def test_a_gpu_that_is_not_there_is_never_replaced_by_the_cpu(cli):
    missing = f"cuda:{torch.cuda.device_count()}" if torch.cuda.device_count() else "cuda"
    assert f"device={missing}" in cli("-m", f"device=cpu,{missing}", code=2).err
    assert not Path("outputs").exists()


def test_a_store_that_cannot_be_written(cli):
    write("file", "")
    assert "another output_dir" in cli(*known("Scales"), "output_dir=file/store", code=2).err


@pytest.mark.parametrize("words", ["batch_sise=1", "dry_run=true", "--cfg job", "launcher=slurm batch_sise=1"])
def test_planning_starts_no_torch(start, tmp_path, words):
    """A stand-in for torch notes that it was imported."""
    write("site/torch.py", "open('torch-was-imported', 'w')")
    out, err = start(*words.split(), env={"PYTHONPATH": f"{tmp_path}/site:{ROOT}"}).communicate(timeout=60)
    assert ("signature" in out or "Did you mean batch_size?" in err) and not (tmp_path / "torch-was-imported").exists()


def test_planning_and_reading_results_never_import_torch():
    code = (
        "import sys; from bench_runner.cli.main import main; import bench_runner.cli.reproduce\n"
        "assert main(['sweep=demo', 'dry_run=true']) == main(['collect']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{code}"], check=True)


def test_the_largest_values_give_whole_rows(cli):
    words = [*QUICK, *known("Scales"), "suite=inference", "timeout_s=2000000", f"batch_size=1,{2**63 - 1}"]
    assert "damaged" not in cli("-m", *words, code=1).err
    rows = pandas.read_parquet("outputs/results.parquet")
    assert rows.batch_size.tolist() == [1, 2**63 - 1] and rows.status.tolist() == ["ok", "error"]

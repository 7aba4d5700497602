"""The Pareto front of a search's stored answer, in words that the terminal and the HTML report share."""

from bench_runner.core import units
from bench_runner.core.tree import Tree
from bench_runner.report.console import Field
from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.texts import describe_texts

# For each column of a score: its name for people, the factor that it is shown with, and its unit.
_SCORES = {"top1_accuracy": ("accuracy", 100, "%"), "miou": ("mIoU", 100, "%"), "sdr_db": ("SDR", 1, " dB")}


def name_of(point: Tree, answer: Tree) -> str:
    """Returns a point's setting, with its size if that was searched."""
    if not answer["over"]:
        return str(point["setting"])
    return f"{point['setting']} at {point[answer['over']]}"


def quality_of(point: Tree) -> str:
    """Returns how near a point's output is to the reference's, by the measure of its task."""
    if point["is_own"]:
        if (point["precision"], point["optimize"]) == ("fp32", "default"):
            return "reference"
        return ""
    if point.get("text_agreement") is not None:
        return describe_texts(point)
    agreement = agreement_of(point)
    if agreement:
        return str(agreement)
    if point["snr_db"] is not None and point["realtime_factor"]:
        return f"SNR {point['snr_db']:.1f} dB"
    if point["cosine_similarity"] is not None:
        return f"cosine {point['cosine_similarity']:.4f}"
    return ""


def score_of(point: Tree) -> str:
    """Returns a point's score on labelled data, with its change against the user's own setting."""
    score = point["score"]
    if not score:
        return ""
    name, scale, unit = _SCORES[score["name"]]
    text = f"{name} {scale * score['value']:.2f}{unit}"
    if not point["is_own"]:
        text += f" ({scale * score['change']:+.2f})"
    return text


def standing_of(point: Tree, answer: Tree) -> str:
    """Returns the word that marks a point as the answer, the user's own, or out of bounds."""
    if point["beyond"]:
        if point.get("objection"):
            return "loses"
        return "over limit"
    if answer["best"] and answer["best"]["signature"] == point["signature"]:
        return "answer"
    if point["is_own"]:
        return "yours"
    return ""


def _error_of(point: Tree) -> str:
    error = point["relative_error"]
    if error is None:
        return ""
    return f"{error:.1e}"


def fields_of(answer: Tree) -> list[Field[Tree]]:
    """Returns the columns of the front's table."""
    over = answer["over"]
    sizes: list[Field[Tree]] = []
    if over:
        sizes.append(Field(over.removesuffix("_size"), lambda point: str(point[over])))
    return [
        Field("signature", lambda point: point["signature"], is_number=False),
        Field("", lambda point: standing_of(point, answer), is_number=False),
        Field("setting", lambda point: point["setting"], is_number=False),
        *sizes,
        Field("speed-up", lambda point: f"{point['speedup']:.2f}x"),
        Field("error", _error_of),
        Field("quality", quality_of, is_number=False),
        Field("on labels", score_of, is_number=False),
        Field("memory", lambda point: units.size(point["memory_bytes"])),
    ]

"""The rows and the sentences of `trend`."""

from collections.abc import Sequence

from orchestrator.analysis.scaling import LEAST_SCALES, Scaling, Trend, scaling_of
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.store.reader import Reader
from qkvbench.output.results import read_comparisons
from workers.errors import InputError


def read_scalings(reader: Reader, suites: Sequence[str], baseline: str | None) -> list[Scaling]:
    found = []
    for comparisons in read_comparisons(reader, suites, baseline).values():
        for task in dict.fromkeys(each.setting.task for each in comparisons):
            own = [each for each in comparisons if each.setting.task == task]
            if (scaling := scaling_of(reader, own)) and scaling.trends:
                found.append(scaling)
    if not found:
        raise InputError(
            f"no task has a variant and its baseline at {LEAST_SCALES} scales, which a trend "
            "needs; add scales to the suite"
        )
    return found


def _record(scaling: Scaling, trend: Trend, size: float) -> dict[str, object]:
    run, largest = scaling.comparisons[0].setting, trend.gaps[-1] if trend.gaps else None
    return {
        "suite": run.suite,
        "task": run.task,
        "variant": trend.variant,
        "baseline": run.baseline,
        "metric": trend.metric.name,
        "change_unit": trend.metric.change_unit,
        "parameters": round(size),
        **estimate_columns(trend.at(size), "change"),
        "extrapolated": trend.is_extrapolated(size),
        "declined": trend.refusal_at(size),
        "scales": len(trend.gaps),
        "largest_scale": largest.scale if largest else None,
        **estimate_columns(trend.left_out, "largest_predicted"),
        **estimate_columns(largest.change if largest else None, "largest_measured"),
        "notes": trend.notes,
    }


def trend_records(scalings: Sequence[Scaling], size: float) -> list[dict[str, object]]:
    return [_record(each, trend, size) for each in scalings for trend in each.trends]


def trend_lines(scaling: Scaling, size: float) -> list[str]:
    run, metric = scaling.comparisons[0].setting, scaling.comparisons[0].metric
    title = f"Suite {run.suite}, task {run.task}: {metric.noun} against {run.baseline}"
    return [title, "", *scaling.sentences(size), "", scaling.method, ""]

"""The record of the GPU's stages, as Markdown."""

from stages import FAILED, SKIPPED
from workloads import NAMES, Card, workloads_of

from support.shapes import shape_named

_TIMED = (*NAMES, "fan-out, warm", "start")


def report_of(record, is_rehearsal):
    results = list(record.results.values())
    rows = [[each.name, each.verdict, f"{each.seconds:.0f}", _remark(each)] for each in results]
    sections = ["## Stages\n\n" + _table(["stage", "verdict", "seconds", ""], rows)]
    if is_rehearsal:
        sections.insert(0, "This is a rehearsal in Triton's interpreter. Its times mean nothing.\n")
    for shape in dict.fromkeys(each.shape for each in results if _has_times(each)):
        sections.append(_times(shape, results, is_rehearsal))
    for each in results:
        texts = [
            f"{name}: {values[-1]}\n"
            for name, values in each.figures.items()
            if isinstance(values[-1], str | dict)
        ]
        shows_output = each.verdict == FAILED or not each.contender
        text = "".join(texts) + each.output * shows_output
        if text.strip() and each.verdict != SKIPPED:
            sections.append(f"## {each.name}: {each.verdict}\n\n````\n{text.strip()}\n````\n")
    return "\n".join(sections)


def _remark(result):
    return result.output if result.verdict == SKIPPED else ""


def _has_times(result):
    return any(name in result.figures for name in NAMES)


def _times(shape, results, is_rehearsal):
    """Each contender's best seconds, beside the card's floor, and two ratios to ours."""
    best = {}
    for each in filter(_has_times, results):
        if each.shape == shape:
            best[each.contender] = {n: min(each.figures[n]) for n in _TIMED if n in each.figures}
    card, title = _card(results), f"## {shape}, in seconds"
    if card:
        title += f", at {card.bytes_per_s / 1e12:.2f} TB/s and {card.flops / 1e12:.0f} TFLOP/s"
    exact = best.get("warmfleet, exact")
    ratios = ["vLLM / warmfleet", *([] if exact is None else ["exact / warmfleet"])]
    workloads, rows = workloads_of(is_rehearsal), []
    for name in _TIMED:
        floor = (
            card.floor_s(shape_named(shape), workloads[name]) if card and name in NAMES else None
        )
        ours = best.get("warmfleet", {}).get(name)
        vllms = [times[name] for who, times in best.items() if "vLLM" in who and name in times]
        ratio = min(vllms) / ours if ours and vllms else None
        cells = [floor, *(times.get(name) for times in best.values()), ratio]
        if exact is not None:
            cells.append(exact[name] / ours if ours and name in exact else None)
        rows.append([name, *("" if cell is None else f"{cell:.3f}" for cell in cells)])
    return f"{title}\n\n" + _table(["workload", "floor", *best, *ratios], rows)


def _card(results):
    for each in results:
        if "flops" in each.figures:
            return Card(each.figures["bytes_per_s"][-1], each.figures["flops"][-1])
    return None


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

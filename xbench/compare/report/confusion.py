"""What classifiers get wrong: a confusion matrix as a table, and the most confident mistakes as pictures."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from xbench.compare.report.markup import Markup, join, tag
from xbench.compare.report.series import Series
from xbench.rundir.mistakes import MISTAKES, Example, Mistakes, UnusableMistakes, read_mistakes
from xbench.rundir.run import Run
from xbench.words import counted

MOST_CLASSES = 20  # in a matrix
MOST_RUNS = 4  # on a page, so that it stays small enough to mail

_RIGHT, _WRONG = "0,114,178", "213,94,0"  # the plots' blue and vermilion

Counts = Counter[tuple[int, int]]  # images by label and prediction


def mistakes_section(series: Sequence[Series], heading: Callable[[int, object], Markup]) -> Markup:
    """Shows one run of a series. `heading` puts a series' colour, given its index, before a name."""
    shown: list[Markup] = []
    notes: list[str] = []
    without_file: list[Run] = []
    not_shown = 0
    for index, each in enumerate(series):
        has_room = len(shown) < MOST_RUNS
        for run in filter(_classifies, each.runs):
            try:
                mistakes = read_mistakes(run)
            except UnusableMistakes as reason:
                notes.append(f"{run.dir / MISTAKES} {reason}. Its mistakes are not shown.")
                continue
            if mistakes and has_room:
                shown.append(_of_run(run, mistakes, heading(index, run.dir)))
                has_room = False
            elif mistakes:
                not_shown += 1
            else:
                without_file.append(run)
    if not_shown:
        notes.append(f"Not shown: the mistakes of {counted(not_shown, 'more run')}. A report on one run shows its own.")
    if without_file:
        others = f" and {len(without_file) - 1:,} more" if len(without_file) > 1 else ""
        notes.append(
            f"No mistakes are stored for {without_file[0].dir}{others}. A run stores them when it finishes, and "
            "earlier releases did not; `xbench eval RUN --predictions FILE` lists every prediction."
        )
    if not (shown or notes):
        return Markup()
    return join([tag("h2", "Mistakes"), *shown, *(tag("p", note, class_="note") for note in notes)])


def _classifies(run: Run) -> bool:
    return run.config.train.task == "classify" and "task" not in run.config.run.own_parts


def _of_run(run: Run, mistakes: Mistakes, heading: Markup) -> Markup:
    counts: Counts = Counter({(label, prediction): images for label, prediction, images in mistakes["counts"]})
    pictures = [_picture(example, run.classes) for example in mistakes["examples"]]
    caption = tag("p", "The most confident mistakes, each with its true class first.", class_="note")
    return tag(
        "section",
        tag("h3", heading),
        tag("p", _summary(run, mistakes, counts)),
        _matrix(counts, run.classes),
        join([caption, tag("div", *pictures, class_="pictures")]) if pictures else "",
    )


def _summary(run: Run, mistakes: Mistakes, counts: Counts) -> str:
    step, best = mistakes["step"], run.manifest.get("best_step")
    right = sum(images for (label, prediction), images in counts.items() if label == prediction)
    sentences = [
        f"The weights of step {step:,}{' (not their EMA)' if run.config.train.ema_decay else ''} get "
        f"{mistakes['images'] - right:,} of {counted(mistakes['images'], 'validation image')} wrong."
    ]
    if unanswered := mistakes["images"] - counts.total():
        sentences.append(f"For {unanswered:,} of them the output is not finite, and those are left out below.")
    if run.saved_step > step:
        sentences.append(f"The run has since gone on to step {run.saved_step:,}.")
    if best and best != step:
        sentences.append(f"The best checkpoint is that of step {best:,}.")
    return " ".join(sentences)


def _name(label: int, classes: Sequence[str]) -> str:
    return classes[label] if label < len(classes) else f"output {label}"


def _most_confused(counts: Counts) -> list[int]:
    """Every label that occurs, if they fit. Otherwise the pairs that are mixed up most often."""
    occurring = {label for pair in counts for label in pair}
    if len(occurring) <= MOST_CLASSES:
        return sorted(occurring)
    chosen: dict[int, None] = {}  # in this order, a pair stands side by side
    for (label, prediction), _ in counts.most_common():
        if label != prediction and len(chosen.keys() | {label, prediction}) <= MOST_CLASSES:
            chosen |= dict.fromkeys((label, prediction))
    return list(chosen)


def _matrix(counts: Counts, classes: Sequence[str]) -> Markup:
    labels, totals = _most_confused(counts), Counter[int]()
    if not labels:
        return Markup()
    for (label, _), images in counts.items():
        totals[label] += images
    is_whole = {label for pair in counts for label in pair} <= set(labels)

    def heading(label: int, scope: str) -> Markup:
        return tag("th", tag("span", _name(label, classes)), scope=scope, title=_name(label, classes))

    def row(label: int) -> Markup:
        shown, total = [counts[label, prediction] for prediction in labels], totals[label]
        cells = [_cell(counts[label, other], total, _RIGHT if other == label else _WRONG) for other in labels]
        cells += [] if is_whole else [_cell(total - sum(shown), total, _WRONG)]
        margins = (f"{total:,}", f"{counts[label, label] / total:.1%}")
        return tag("tr", heading(label, "row"), *cells, *(tag("td", text, class_="note") for text in margins))

    extra = [*([] if is_whole else ["any other"]), "images", "right"]
    head = tag(
        "tr",
        tag("th"),
        *(heading(label, "col") for label in labels),
        *(tag("th", tag("span", text), scope="col", class_="note") for text in extra),
    )
    caption = "A row is a true class, and a column a prediction."
    caption += "" if is_whole else f" These are the {len(labels)} most confused of {len(classes):,} classes."
    table = tag("table", head, *(row(label) for label in labels if totals[label]))
    return tag("div", tag("p", caption, class_="note"), table, class_="matrix")


def _cell(images: int, total: int, colour: str) -> Markup:
    """The root keeps a small share visible, and the limit keeps the number readable."""
    if not images:
        return tag("td")
    return tag("td", f"{images:,}", style=f"background: rgba({colour},{0.6 * math.sqrt(images / total):.2f})")


def _picture(example: Example, classes: Sequence[str]) -> Markup:
    thumbnail, name = example["thumbnail"], example["image"]
    if thumbnail:
        picture = tag("img", src=f"data:image/jpeg;base64,{thumbnail}", alt=name)
    else:
        picture = tag("div", "could not be read", class_="missing note")
    caption = tag(
        "figcaption",
        tag("div", tag("strong", _name(example["label"], classes))),
        tag("div", "taken for ", tag("bdi", _name(example["prediction"], classes)), f", {example['confidence']:.1%}"),
        tag("div", name, class_="note"),
    )
    return tag("figure", picture, caption)

"""Giving a model the size of another. Only the width changes: never the depth or the number of heads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from uvit.models.spec import ModelSpec, count_macs, count_parameters
from uvit.system.errors import UvitError, require_within

Measure = Callable[[ModelSpec, int], int]
MEASURES: dict[str, Measure] = {"parameters": count_parameters, "flops": count_macs}
MATCH_TOLERANCE = 0.05
SAME_SIZE = 0.01
LONGEST_GAP = 32  # between two head widths that a block can run


def mismatch(spec: ModelSpec, reference: ModelSpec, num_classes: int, measure: Measure = count_parameters) -> float:
    """How much larger `spec` is than `reference`, as a share."""
    return measure(spec, num_classes) / measure(reference, num_classes) - 1


def mismatch_in_words(model: str, reference: str, excess: float, matched: str) -> str:
    size = f"{abs(excess):.1%} {'more' if excess > 0 else 'fewer'} {matched.replace('flops', 'FLOPs')}"
    return f"{model} has {size} than {reference}: no width that it can take comes within {MATCH_TOLERANCE:.0%}."


def is_matched(spec: ModelSpec, reference: ModelSpec, num_classes: int, measure: Measure = count_parameters) -> bool:
    return abs(mismatch(spec, reference, num_classes, measure)) <= MATCH_TOLERANCE


@cache
def nearest_width(spec: ModelSpec, reference: ModelSpec, num_classes: int, measure: Measure) -> ModelSpec:
    """`spec` at the width, of those that its block can run, whose size is nearest to that of `reference`."""
    target = measure(reference, num_classes)
    errors: list[UvitError] = []

    def at(head_width: int) -> ModelSpec:
        return replace(spec, embed_dim=head_width * spec.num_heads)

    def size(head_width: int) -> int:
        return measure(at(head_width), num_classes)

    def first_that_runs(head_widths: Iterable[int]) -> int | None:
        for head_width in head_widths:
            try:
                size(head_width)
                return head_width
            except UvitError as error:
                errors.append(error)
        return None

    def near(guess: int) -> int | None:
        return first_that_runs(sorted(range(1, guess + LONGEST_GAP), key=lambda each: abs(each - guess))[:LONGEST_GAP])

    if not (start := near(max(1, spec.embed_dim // spec.num_heads))):
        raise errors[0]
    best = near(max(1, round(start * (target / size(start)) ** 0.5))) or start
    while True:
        step = 1 if size(best) < target else -1
        other = first_that_runs(range(best + step, max(0, best + step * (LONGEST_GAP + 1)), step))
        if not other or abs(size(other) - target) >= abs(size(best) - target):
            return at(best)
        best = other


def reshaped(spec: ModelSpec, depth: int | None, heads: int | None, num_classes: int) -> ModelSpec:
    """`spec` with another depth or number of heads, and as near to its own width as those heads allow."""
    spec = spec if depth is None else replace(spec, depth=depth)
    if heads is None or heads == spec.num_heads:
        return spec
    require_within("The number of heads", heads, 1, spec.embed_dim)
    guess = replace(spec, num_heads=heads, embed_dim=heads * round(spec.embed_dim / heads))
    return nearest_width(guess, spec, num_classes, count_parameters)


def match_size(
    spec: ModelSpec,
    reference: ModelSpec,
    num_classes: int,
    known: Sequence[ModelSpec] = (),
    measure: Measure = count_parameters,
) -> ModelSpec:
    """`spec` with the size of `reference`.

    `known` are models whose shapes are already taken to match it. A block that has the size of one of them in its
    shape gets that shape, so that a copy of uViT's layer, or a small change to it, is as wide as uViT.
    """
    for model in known:
        shaped = replace(spec, depth=model.depth, num_heads=model.num_heads, embed_dim=model.embed_dim)
        try:
            if abs(mismatch(shaped, model, num_classes, measure)) <= SAME_SIZE:
                return shaped
        except UvitError:  # it cannot run in that shape
            continue
    return nearest_width(spec, reference, num_classes, measure)

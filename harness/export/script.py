"""Setups as a shell script: each command is quoted, and everything else is a comment."""

import math
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from harness.errors import UserError
from harness.export.deployments import Deployment
from harness.export.launch import Site
from harness.export.server import Server

WIDTH = 100
EAGLE3_OVERRIDES = ("taps", "rope_theta", "norm_output")


def script(server: Server, setups: Sequence[Deployment], site: Site) -> str:
    header = (
        f"Flags checked against {server.name} at {server.version}, but not run on it. Speed-ups are those "
        f"of specsweep's engine, unless a runner or your costs are named, and {server.name}'s will differ."
    )
    if len(setups) > 1:
        header += f" There is one command for each of {len(setups)} settings: start the one that you need."
    return "\n\n".join([_paragraph(header), *(_block(server, setup, site) for setup in setups)])


def _block(server: Server, setup: Deployment, site: Site) -> str:
    launch = server.launch(setup, site)
    choices = [note for each in setup.schedule for note in (*_headline(each), *each.notes)]
    if not choices:
        choices = [*[f"[{setup.setting}]"] * bool(setup.setting), *_headline(setup)]
    if setup.is_capped:
        choices.append(
            f"Concurrent requests are capped at {setup.facts.batch_size}, since a speed-up holds only near "
            "its batch size. For other loads, see python -m harness.plan."
        )
    notes = [*choices, *setup.notes, *launch.notes, *_left_behind(setup)]
    lines = [_paragraph(note) for note in notes]
    if launch.preparation:
        lines.append(_paragraph(f"{server.name} reads only GGUF files. Make them first, with its converter:"))
        lines += [f"#   {_printable(shlex.join(step.command))}" for step in launch.preparation]
    return "\n".join([*lines, " \\\n    ".join(map(_quoted, launch.lines))])


def _headline(setup: Deployment) -> Iterator[str]:
    facts, (speedup, low, high) = setup.facts, setup.speedup
    where = f"at batch size {facts.batch_size}" + (f" on {facts.device}" if facts.device else "")
    where += f", in {facts.dtype}" if facts.dtype else ""
    where += "" if facts.runner == "engine" else f", with runner={facts.runner}"
    if setup.is_plain:
        yield f"Plain decoding, {where}."
        return
    what = f"{setup.strategy} with {setup.tree}"
    if setup.basis == "predicted":
        yield f"{what}: predicted {speedup:.2f}x at batch size {facts.batch_size}, not measured."
    elif setup.basis == "untried":
        yield f"{what}: the nearest tree, neither measured nor predicted. Measure it before you rely on it."
    elif math.isnan(speedup):
        yield f"{setup.name}: {what}. It was not timed against a baseline, so its speed-up is unknown."
    else:
        bounds = "too few samples for bounds" if math.isnan(low) else f"95% interval {low:.2f} to {high:.2f}"
        yield f"{setup.name}: {what}, measured {speedup:.2f}x with prefill ({bounds}) {where}."
        if speedup >= 1 and low <= 1:
            yield "That is not clearly faster than plain decoding."


def _left_behind(setup: Deployment) -> Iterator[str]:
    """What the cell ran with, and the command does not carry."""
    facts = setup.facts
    if facts.temperature > 0:
        yield (
            f"Set sampling in each request. The run used temperature={facts.temperature:g}, "
            f"top_k={facts.top_k} and top_p={facts.top_p:g}."
        )
    if setup.chat_template:
        yield f"The run used the chat template {setup.chat_template}. Give the server the same."
    if setup.is_plain:
        return
    if path := setup.drafter.path:  # such as a tensor that we replaced, and a server will load as it is
        yield from (f"In the run: {note}" for note in facts.notes if path in note)
    if facts.verify == "rejection":
        yield "The run sampled its drafts. A server drafts greedily by default, so acceptance will differ."
    if overrides := [
        f"{key}={setup.option(key)}" for key in EAGLE3_OVERRIDES if setup.option(key) is not None
    ]:
        yield f"The run set {', '.join(overrides)}. The server follows the drafter's config.json: mend that."


def _paragraph(text: str) -> str:
    lines = textwrap.wrap(_printable(text), WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def _printable(text: str) -> str:
    """With control characters spelled out, so that none can end a comment."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _quoted(words: Sequence[str]) -> str:
    for word in words:
        # Quotes hold a newline, but a terminal acts on other control characters before the shell sees them.
        if any(char != "\n" and (char < " " or char == "\x7f") for char in word):
            raise UserError(f"{word!r} holds a control character, which is unsafe to paste. Rename it.")
    return shlex.join(words)

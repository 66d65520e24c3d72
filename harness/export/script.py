"""Setups as a shell script: each command is quoted, and everything else is a comment."""

import math
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import UserError
from harness.export.deployments import Deployment
from harness.export.launch import Launch, Prerequisite, Site
from harness.export.server import Server

WIDTH = 100


def script(
    server: Server, setups: Sequence[Deployment], site: Site, make: Callable[[Prerequisite], str | None]
) -> str:
    """`make` is given each step that needs nothing but specsweep, and says why if it could not do it."""
    refusals = [server.target_obstacle(setup) for setup in setups]
    if all(refusals):
        raise UserError(f"This run cannot be exported. {refusals[0]}")
    untried = "" if server.has_run else ", but not run on it"
    header = (
        f"Flags checked against {server.name} at {server.version}{untried}. "
        "Speed-ups are those of specsweep's engine, unless a runner or your costs are named, and "
        f"{server.name}'s will differ."
    )
    if (count := refusals.count(None)) > 1:
        header += f" There is one command for each of {count} settings: start the one that you need."
    blocks = [
        _paragraph(f"[{setup.setting}] has no command. {refusal}")
        if refusal
        else _block(server, setup, site, make)
        for setup, refusal in zip(setups, refusals, strict=True)
    ]
    return "\n\n".join([_paragraph(header), *blocks])


def _block(server: Server, setup: Deployment, site: Site, make: Callable[[Prerequisite], str | None]) -> str:
    launch = _as_it_ran(server, setup, site)
    choices = [note for each in setup.schedule for note in (*_headline(each), *each.notes)]
    if not choices:
        choices = [*[f"[{setup.setting}]"] * bool(setup.setting), *_headline(setup)]
    elif not (largest := setup.schedule[-1]).is_plain:
        choices.append(f"Drafting stops above batch size {largest.facts.batch_size}, the largest planned.")
    if setup.is_capped:
        choices.append(
            f"Concurrent requests are capped at {setup.facts.batch_size}, since a speed-up holds only near "
            "its batch size. For other loads, see python -m harness.plan."
        )
    failures = [failure for step in launch.preparation if step.own and (failure := make(step))]
    notes = [*choices, *setup.notes, *launch.notes, *failures, *_left_behind(setup, site)]
    lines = [_paragraph(note) for note in notes]
    steps = [step for step in launch.preparation if step.own or site.converter]
    if manual := [step for step in launch.preparation if step not in steps]:
        lines.append(_paragraph(f"{server.name} reads only GGUF files. Make them first, with its converter:"))
        lines += [f"#   {_printable(shlex.join(step.command))}" for step in manual]
    if site.folder != Path() and (steps or launch.files):
        lines.append(_quoted(["mkdir", "-p", str(site.folder)]))
    lines += map(_once, steps)
    lines += [f"cat > {_quoted([name])} <<'EOF'\n{text}EOF" for name, text in launch.files.items()]
    variables = "".join(f"{name}={_quoted([value])} " for name, value in launch.environment.items())
    return "\n".join([*lines, variables + " \\\n    ".join(map(_quoted, launch.lines))])


def _as_it_ran(server: Server, setup: Deployment, site: Site) -> Launch:
    """With the runner's own flags and files, where this very server was timed."""
    options = setup.facts.runner_options if setup.facts.runner == server.runner else {}
    ready = replace(site, target_gguf=options.get("gguf"), drafter_gguf=options.get("draft_gguf"))
    launch = server.launch(setup, ready)
    if args := options.get("args"):
        launch.add(*(shlex.split(args) if isinstance(args, str) else args))
    if options.get("url"):
        launch.notes.append("The run used a server that was already running. Add the flags that it had.")
    return launch


def _once(step: Prerequisite) -> str:
    """Under another name at first, so that an interrupted step is not taken for done."""
    part = f"{step.output}.part"
    if step.own:  # It sees to that itself.
        return f"[ -e {_quoted([step.output])} ] ||\n    {_quoted(step.command)}"
    rename = _quoted(["mv", part, step.output])
    return f"[ -e {_quoted([step.output])} ] || {{\n    {_quoted(step.writing(part))} &&\n    {rename}\n}}"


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


def _left_behind(setup: Deployment, site: Site) -> Iterator[str]:
    """What the cell ran with, and the command does not carry."""
    facts = setup.facts
    if not site.dtype and setup.dtype == "float32":
        yield "The run was in float32. On a GPU that is slow, or refused: export with --dtype bfloat16 there."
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

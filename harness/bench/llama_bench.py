"""llama.cpp's own benchmark, which leaves out its server and its sampler, and so shows it at its fastest."""

import json
import shutil
import subprocess
from pathlib import Path

import torch

from harness.errors import UserError


def check(program: str, files: list[str]) -> None:
    if bool(program) != bool(files) or len(files) > 3:
        raise UserError(
            "Give --llama-bench together with --gguf, and one to three files: 16-bit, int8, int4."
        )
    if program and not shutil.which(program):
        raise UserError(f"--llama-bench {program} is no program. Give the path of llama.cpp's llama-bench.")
    for file in files:
        if not Path(file).is_file() or "," in file:  # It would read a comma as a list.
            raise UserError(f"--gguf {file} must be a file, with no comma in its path.")


def seconds(program: str, file: str, prompt: int, tokens: int, notes: list[str]) -> float:
    """For a prompt, or else for decoding, on as many threads as ours. Notes what the program says it ran."""
    flags = {"m": file, "p": prompt, "n": tokens, "t": torch.get_num_threads(), "r": 1}
    words = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
    done = subprocess.run([program, *words, "-o", "json"], capture_output=True, errors="replace", check=False)
    try:
        [found] = json.loads(done.stdout)
        notes.append("llama.cpp {build_commit} ran {model_type} on {backends}.".format(**found))
        return found["avg_ns"] / 1e9
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{program} gave no timing for {file}. Check that it is llama-bench, and the file a GGUF model. "
            f"It said: {done.stderr[-500:].strip()}"
        ) from error
